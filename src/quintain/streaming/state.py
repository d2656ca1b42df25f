"""Writes and reads a stream's state, and makes a loaded state apply to the next pass only."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch.utils.data import get_worker_info

from quintain.errors import QuintainError, require_format
from quintain.streaming.planning.order import ORDERS
from quintain.streaming.planning.schedule import Position

STATE_FORMAT = 1
_MAX_WORKERS = 1024


def write_state(position: Position, order: int, version: int | list[int], fingerprint: str) -> dict[str, Any]:
    """`version` is the table's, or a list of those of a mixture's sources."""
    header = {"format": STATE_FORMAT, "order": order, "version": version}
    return {**header, **asdict(position), "fingerprint": fingerprint}


def read_state(state: Mapping[str, Any]) -> tuple[Position, list[int], str]:
    if not isinstance(state, Mapping) or not {"format", "fingerprint"} <= state.keys():
        raise QuintainError("That is not a Stream's state. Pass what state_dict() returned.")
    require_format(state, STATE_FORMAT, "The stream's state")
    require_format({"format": state["order"]}, max(ORDERS), "The order in the stream's state")
    versions = state["version"] if isinstance(state["version"], list) else [state["version"]]
    return Position(state["step"], state["epoch"], state["blocks"], state["lanes"]), versions, state["fingerprint"]


class ResumePoint:
    """Holds where the next pass starts. `DataLoader` workers have copies, so they mark it used in shared memory."""

    def __init__(self, position: Position) -> None:
        self._position, self._used_by = position, torch.zeros(_MAX_WORKERS, dtype=torch.bool).share_memory_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._used_by.share_memory_()

    def use(self) -> Position | None:
        """Returns the position, or None if an earlier pass has used it."""
        if (worker := get_worker_info()) is None:
            return None if self._used_by.any() else self._position
        used = bool(self._used_by[worker.id])
        self._used_by[worker.id] = self._used_by[worker.num_workers :] = True
        return None if used else self._position
