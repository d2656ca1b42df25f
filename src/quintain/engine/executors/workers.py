"""Runs tasks with a bounded number in flight and bounded retries: on Ray, on threads, or one by one in this process.

Quintain's own tasks begin on threads if no Ray is at hand, since small work is over before one could start. They spend
their time in Lance, Arrow and compiled kernels, outside the GIL. If the work turns out long, Ray gets the rest.
"""

import os
import pickle
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from quintain.engine.executors import cluster, shared_storage
from quintain.engine.executors.resources import Capacity, Resources
from quintain.engine.executors.user_code import pack
from quintain.errors import QuintainError, cause, require_at_least
from quintain.progress import say

Item = TypeVar("Item")
Result = TypeVar("Result")

ATTEMPTS = 8
_STORAGE_ATTEMPTS = 4
# Beyond this many, the Python between the kernels would hold the threads up.
_MOST_THREADS = 8
# Threads run for this long before their speed is judged: the first tasks are the largest, and load the kernels.
_SECONDS_OBSERVED = 10.0
# Ray takes over if that would save the time that it takes to start, and for all work with more than the second to go.
_SECONDS_TO_START_RAY, _SECONDS_WORTH_RAY = 8.0, 60.0
# What no retry would cure.
_LASTING = ("Permission denied", "File too large", "Read-only file system", "Operation not permitted")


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
        if any(reason in str(error) for reason in _LASTING):
            raise QuintainError(
                f"{cause(error)}. Finished work is kept: fix that and run the same command again."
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
        shared_storage.require_seen(signs)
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
    """Where tasks run: on at most `limit` workers at once, or in this process if that is 0."""

    limit: int | None = None
    address: str | None = None
    resources: Resources = Resources()
    # Seconds to wait for a node that has the resources.
    wait: float = 600
    # The places that tasks write to and read from, which all nodes must share.
    written: tuple[str, ...] = ()
    read: tuple[str, ...] = ()
    # Whether the tasks run the user's UDFs. Those may crash or hang, so each needs a process of its own.
    users_udfs: bool = False

    def __post_init__(self) -> None:
        require_at_least(0, workers=self.limit, wait=self.wait)

    @cached_property
    def _capacity(self) -> Capacity:
        return Capacity(cluster.connect(self.address), self.resources, self.wait, self.users_udfs)

    def threads(self) -> int:
        """How many threads to begin on; 0 to go straight to Ray."""
        if self.limit == 0 or self.users_udfs or self.resources.gpus or not cluster.must_start(self.address):
            return 0
        return min(_cores(), self.limit or _MOST_THREADS, _MOST_THREADS)

    def count(self) -> int:
        """How many tasks can run at once now. It may connect to Ray."""
        if self.limit == 0:
            return 1
        if threads := self.threads():
            return threads
        slots = max(self._capacity.slots(), 1)
        return min(slots, self.limit or slots)

    def run(
        self,
        function: Callable[[Item], Result],
        queue: deque[Item],
        after_loss: Callable[[Item], Item] = lambda item: item,
    ) -> Iterator[tuple[Item, Result]]:
        """Yields each item with its result, as they finish. The caller may add to `queue` meanwhile.

        `function` is a dataclass, of which each worker gets its own copy. An item whose worker died is tried again as
        `after_loss(item)`.
        """
        if self.limit == 0:
            while queue:
                yield (item := queue.popleft()), _with_retries(function, item)
        elif threads := self.threads():
            yield from _run_on_threads(function, queue, threads)
        if queue:
            ray = cluster.connect(self.address)
            with shared_storage.signs(self.written, self.read) as signs:
                yield from self._run_on_ray(ray, ray.put(pack((signs, function))), queue, after_loss)

    def _run_on_ray(
        self, ray: Any, packed: Any, queue: deque[Item], after_loss: Callable[[Item], Item]
    ) -> Iterator[tuple[Item, Any]]:
        token, capacity = uuid.uuid4().hex, self._capacity
        task = ray.remote(max_retries=0, **self.resources.options())(_run)
        slot = ray.remote(**self.resources.options())(_GpuSlot) if self.resources.gpus else None
        retries: deque[_Try[Item]] = deque()
        idle: list[Any] = []
        # What each reference stands for: a try (None while an actor starts) and the actor, if any.
        flying: dict[Any, tuple[_Try[Item] | None, Any]] = {}
        try:
            while queue or retries or any(attempt for attempt, _ in flying.values()):
                # More than fit, so that no worker waits for the driver and an autoscaler sees demand.
                window = 2 * capacity.slots() + 2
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


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _with_retries(function: Callable[[Item], Result], item: Item) -> Result:
    attempt = _Try(item)
    while True:
        time.sleep(attempt.delay)
        try:
            return function(item)
        except OSError as error:
            attempt.storage_failed(error)


def _run_on_threads(function: Any, queue: deque[Item], count: int) -> Iterator[tuple[Item, Any]]:
    """Leaves the rest in `queue` once that is worth starting Ray for."""
    own, began, cpu_began = threading.local(), time.monotonic(), time.process_time()
    done, too_long = 0, False
    flying: dict[Future[Any], Item] = {}
    with ThreadPoolExecutor(count, "quintain-task", lambda: setattr(own, "function", replace(function))) as threads:
        while flying or (queue and not too_long):
            # Few at first, since tasks that hold the GIL would only slow each other.
            while queue and len(flying) < min(count, 2 + done) and not too_long:
                item = queue.popleft()
                flying[threads.submit(lambda each: _with_retries(own.function, each), item)] = item
            for future in wait(flying, return_when=FIRST_COMPLETED).done:
                done += 1
                yield flying.pop(future), future.result()
            if (spent := time.monotonic() - began) > _SECONDS_OBSERVED:
                left, idle = spent * len(queue) / done, 1 - (time.process_time() - cpu_began) / (spent * count)
                too_long = too_long or left > _SECONDS_WORTH_RAY or left * idle > _SECONDS_TO_START_RAY
