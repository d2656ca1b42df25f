"""Catches the set-ups in which a stream's ranks would silently not get their own share of the data."""

import sys
import traceback
import warnings

import torch.distributed as dist

from quintain.errors import QuintainError

# With several processes, these classes of Accelerate's share out a dataset themselves.
_SHARDERS = ("DataLoaderDispatcher", "IterableDatasetShard")


def _is_sharded_by_caller() -> bool:
    if "accelerate" not in sys.modules or not dist.is_initialized() or dist.get_world_size() == 1:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(None))
    callers = (
        each.f_locals.get("self") for each in frames if each.f_globals.get("__name__") == "accelerate.data_loader"
    )
    return any(type(each).__name__ in _SHARDERS for each in callers)


def check_sharding(world_size: int, warn: bool) -> None:
    is_sharded = _is_sharded_by_caller()
    if is_sharded and world_size > 1:
        raise QuintainError(
            "This Stream already holds one rank's share, and Accelerate would share that out again, so most of the "
            "data would never be seen. Use quintain.StreamTrainer in place of Trainer, or leave the stream's loader "
            "out of accelerator.prepare()."
        )
    if warn and world_size == 1 and not is_sharded and dist.is_initialized() and dist.get_world_size() > 1:
        warnings.warn(
            f"This Stream has world_size=1, so each of the {dist.get_world_size()} processes reads the same batches. "
            "If they are data-parallel, pass rank and world_size.",
            stacklevel=3,
        )
