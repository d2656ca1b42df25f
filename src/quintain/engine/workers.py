"""Runs tasks on Ray with a bounded number in flight and bounded retries, or in this process."""

import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from quintain.engine import cluster, sharing
from quintain.engine.resources import Resources, Supply
from quintain.engine.shipping import pack
from quintain.errors import QuintainError, cause, require_at_least
from quintain.progress import say

Item = TypeVar("Item")
Result = TypeVar("Result")

ATTEMPTS = 8
_STORAGE_ATTEMPTS = 4


@dataclass
class _Try(Generic[Item]):
    item: Item
    losses: int = 0
    storage_errors: int = 0

    @property
    def delay(self) -> float:
        return 0.25 * (3**self.storage_errors - 1)

    def storage_failed(self, error: OSError) -> None:
        self.storage_errors += 1
        if "No space left" in str(error) or "quota exceeded" in str(error):
            raise QuintainError(
                f"The disk is full: {cause(error)}. Finished work is kept: free some space and run the "
                "same command again."
            ) from error
        if self.storage_errors == _STORAGE_ATTEMPTS:
            raise QuintainError(
                f"Storage failed {_STORAGE_ATTEMPTS} times on {self.item}: {cause(error)}. Finished work "
                "is kept: run the same command again once storage is back."
            ) from error
        say(f"Storage failed on {self.item}: {cause(error)}. Trying again.")

    def worker_lost(self, error: Exception) -> None:
        self.losses += 1
        if self.losses == ATTEMPTS:
            raise QuintainError(
                f"{ATTEMPTS} workers died on {self.item}, the last with: {cause(error)}. If they ran out of "
                "memory, use fewer --workers. Finished work is kept."
            ) from error
        say(f"A worker was lost on {self.item}. Trying again.")


_unpacked: dict[str, Callable[[Any], Any]] = {}


def _run(token: str, packed: bytes, item: Any, delay: float) -> Any:
    """On a worker. The function is unpacked once, so what it sets up serves all its tasks there."""
    time.sleep(delay)
    if token not in _unpacked:
        _unpacked.clear()
        try:
            signs, function = pickle.loads(packed)
        except ImportError as error:
            raise QuintainError(
                f"A worker cannot load the task's code: {error}. Install that package on every node, or "
                "name it in the Ray job's runtime environment."
            ) from error
        sharing.require_seen(signs)
        _unpacked[token] = function
    return _unpacked[token](item)


class _GpuSlot:
    """An actor, so that a model stays on the GPU that it was loaded on. Tasks may be moved to another."""

    def ready(self) -> None:
        return None

    def run(self, token: str, packed: bytes, item: Any, delay: float) -> Any:
        return _run(token, packed, item, delay)


@dataclass(frozen=True)
class Workers:
    """Where tasks run: on at most `limit` Ray workers at once, or in this process if that is 0."""

    limit: int | None = None
    address: str | None = None
    resources: Resources = Resources()
    # Seconds to wait for a node that has the resources.
    wait: float = 600
    # The places that tasks write to and read from, which all nodes must share.
    written: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    # Whether the user chose `resources` and `wait`, and so can be told to change them.
    users_udfs: bool = False

    def __post_init__(self) -> None:
        require_at_least(0, workers=self.limit, wait=self.wait)

    @cached_property
    def _supply(self) -> Supply:
        return Supply(cluster.connect(self.address), self.resources, self.wait, self.users_udfs)

    def count(self) -> int:
        """How many tasks can run at once now. Connects to Ray."""
        if self.limit == 0:
            return 1
        slots = max(self._supply.slots(), 1)
        return min(slots, self.limit or slots)

    def run(
        self,
        function: Callable[[Item], Result],
        queue: deque[Item],
        after_loss: Callable[[Item], Item] = lambda item: item,
    ) -> Iterator[tuple[Item, Result]]:
        """Yields each item with its result, as they finish. The caller may add to `queue` meanwhile.

        An item whose worker died is tried again as `after_loss(item)`.
        """
        if self.limit == 0:
            yield from _run_here(function, queue)
        elif queue:
            ray = cluster.connect(self.address)
            with sharing.signs(self.written, self.read) as signs:
                yield from self._run_on_ray(ray, ray.put(pack((signs, function))), queue, after_loss)

    def _run_on_ray(
        self, ray: Any, packed: Any, queue: deque[Item], after_loss: Callable[[Item], Item]
    ) -> Iterator[tuple[Item, Any]]:
        token, supply = uuid.uuid4().hex, self._supply
        task = ray.remote(max_retries=0, **self.resources.options())(_run)
        slot = ray.remote(**self.resources.options())(_GpuSlot) if self.resources.gpus else None
        retries: deque[_Try[Item]] = deque()
        idle: list[Any] = []
        # What each reference stands for: a try (None while an actor starts) and the actor, if any.
        flying: dict[Any, tuple[_Try[Item] | None, Any]] = {}
        try:
            while queue or retries or any(attempt for attempt, _ in flying.values()):
                # More than fit, so that no worker waits for the driver and an autoscaler sees demand.
                window = 2 * supply.slots() + 2
                while (queue or retries) and len(flying) < min(window, self.limit or window):
                    if slot and not idle:
                        if sum(not attempt for attempt, _ in flying.values()) >= len(queue) + len(retries):
                            break
                        actor = slot.remote()
                        flying[actor.ready.remote()] = (None, actor)
                        continue
                    attempt = retries.popleft() if retries else _Try(queue.popleft())
                    actor = idle.pop() if slot else None
                    submit = actor.run if actor else task
                    flying[submit.remote(token, packed, attempt.item, attempt.delay)] = (attempt, actor)
                for reference in ray.wait(list(flying), timeout=1)[0]:
                    landed, actor = flying.pop(reference)
                    idle += [actor] if actor else []
                    try:
                        result = ray.get(reference)
                    except ray.exceptions.RayError as error:
                        if isinstance(error, ray.exceptions.RayTaskError) and landed:
                            _task_raised(landed, error)
                        else:
                            idle = [other for other in idle if other is not actor]
                            if not landed:
                                raise
                            landed.worker_lost(error)
                            landed.item = after_loss(landed.item)
                        retries.append(landed)
                    else:
                        if landed:
                            yield landed.item, result
        finally:
            if ray.is_initialized():
                for reference, (_, actor) in flying.items():
                    ray.kill(actor) if actor else ray.cancel(reference, force=True)
                for actor in idle:
                    ray.kill(actor)


def _task_raised(attempt: _Try[Any], error: Any) -> None:
    if isinstance(error.cause, QuintainError):
        raise error.cause from None
    if not isinstance(error.cause, OSError):
        raise error
    attempt.storage_failed(error.cause)


def _run_here(function: Callable[[Item], Result], queue: deque[Item]) -> Iterator[tuple[Item, Result]]:
    while queue:
        attempt = _Try(queue.popleft())
        while True:
            time.sleep(attempt.delay)
            try:
                result = function(attempt.item)
                break
            except OSError as error:
                attempt.storage_failed(error)
        yield attempt.item, result
