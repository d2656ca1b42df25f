"""What a task asks Ray for, and whether the cluster has it."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quintain.engine.executors import cluster
from quintain.errors import QuintainError
from quintain.progress import duration, say, scaled

_SECONDS_BETWEEN_LOOKS = 2.0
# Tasks that need no GPU stay off the nodes that have this label set to "true", so an autoscaler starts none for them.
GPU_ONLY = "quintain/gpu-only"


@dataclass(frozen=True)
class Resources:
    cpus: float = 1
    gpus: float = 0
    memory: int = 0

    def options(self) -> dict[str, Any]:
        asked = {"num_cpus": self.cpus, "num_gpus": self.gpus, "memory": self.memory}
        return asked if self.gpus else {**asked, "label_selector": {GPU_ONLY: "!true"}}

    def may_use(self, node: Mapping[str, Any]) -> bool:
        return node["Alive"] and bool(self.gpus or node.get("Labels", {}).get(GPU_ONLY) != "true")

    def fits(self, node: Mapping[str, float]) -> int:
        """Returns how many such tasks a node with these resources runs at once."""
        wanted = {"CPU": self.cpus, "GPU": self.gpus, "memory": self.memory}
        return min(math.floor(node.get(name, 0) / amount + 1e-9) for name, amount in wanted.items() if amount)

    def __str__(self) -> str:
        parts = [f"{self.cpus:g} CPU"]
        parts += [f"{self.gpus:g} GPU"] if self.gpus else []
        parts += [f"{scaled(self.memory, 'B')} of memory"] if self.memory else []
        return " and ".join(parts)


class Capacity:
    """Watches the cluster's nodes. Says when none can run a task, and gives up after `wait` seconds."""

    def __init__(self, ray: Any, resources: Resources, wait: float, users_udfs: bool) -> None:
        self._users_udfs = users_udfs
        self.ray, self.resources, self._wait = ray, resources, wait
        self._slots = 0
        self._looked = -math.inf
        self._lacking_since: float | None = None

    def slots(self) -> int:
        if (now := time.monotonic()) - self._looked >= _SECONDS_BETWEEN_LOOKS:
            nodes = [node["Resources"] for node in self.ray.nodes() if self.resources.may_use(node)]
            first, self._looked = self._looked < 0, now
            self._slots = sum(map(self.resources.fits, nodes))
            if not self._slots:
                self._lack(now)
            else:
                self._lacking_since = None
                if first and not cluster.is_private() and not self._any_free():
                    say(f"Waiting for {self.resources}: the cluster has that, but other work holds it.")
        return self._slots

    def _any_free(self) -> bool:
        return self.resources.fits(self.ray.available_resources()) > 0

    def _lack(self, now: float) -> None:
        if cluster.is_private():
            fix = "Ask for less in the UDF, or give" if self._users_udfs else "Give"
            raise QuintainError(
                f"Each task needs {self.resources}, which this machine does not have. {fix} the --address of a "
                "cluster that has it."
            )
        if self._lacking_since is None:
            self._lacking_since = now
            say(f"Waiting up to {duration(self._wait)} for a node with {self.resources}.")
        elif now - self._lacking_since > self._wait:
            fix = (
                "Add one, ask for less in the UDF, or raise --wait" if self._users_udfs else "Add one, or raise --wait"
            )
            raise QuintainError(
                f"No node with {self.resources} joined the cluster within {duration(self._wait)}. {fix}. Finished "
                "work is kept."
            )
