"""Runs tasks on Ray, a bounded number at a time, and runs a task again if its worker dies."""

import pickle
import signal
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from quintain.engine.executors import shared_storage
from quintain.engine.executors.resources import Capacity
from quintain.errors import QuintainError, cause
from quintain.progress import say
from quintain.table.retries import WORKER_LOSSES


@dataclass
class _Attempt:
    item: Any
    losses: int = 0

    def worker_lost(self, error: Exception) -> None:
        self.losses += 1
        what = f"task {self.item}" if isinstance(self.item, int) else self.item
        if self.losses == WORKER_LOSSES:
            raise QuintainError(
                f"{WORKER_LOSSES} workers died on {what}, the last with: {cause(error)}. If they ran out of "
                "memory, use fewer --workers. Finished work is kept."
            ) from error
        say(f"A worker was lost on {what}. Trying again.")


_unpacked: dict[str, Callable[[Any, bool], Any]] = {}


def _run(token: str, packed: bytes, item: Any, after_loss: bool) -> Any:
    """Runs on a worker. A user's error is returned, since Ray would log it if the driver had stopped at another."""
    # Ray would turn SIGTERM into an exception, which a UDF or a library may catch, and then give a wrong value.
    rays_handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        return _function(token, packed)(item, after_loss)
    except QuintainError as error:
        return error
    finally:
        signal.signal(signal.SIGTERM, rays_handler)


def _function(token: str, packed: bytes) -> Callable[[Any, bool], Any]:
    """Unpacks the function once on each worker, so that what it sets up serves all its tasks there."""
    if token not in _unpacked:
        _unpacked.clear()
        try:
            probes, function = pickle.loads(packed)
        except ImportError as error:
            raise QuintainError(
                f"A worker cannot load the task's code: {error}. Install that package on every node, or "
                "name it in the Ray job's runtime environment."
            ) from error
        shared_storage.require_visible(probes)
        _unpacked[token] = function
    return _unpacked[token]


class _GpuSlot:
    """An actor, so that a model stays on the GPU that it was loaded on. Tasks may be moved to another."""

    def ready(self) -> None:
        return None

    def run(self, token: str, packed: bytes, item: Any, after_loss: bool) -> Any:
        return _run(token, packed, item, after_loss)


def run(capacity: Capacity, function: bytes, queue: deque[Any], limit: int | None) -> Iterator[tuple[Any, Any]]:
    ray, resources = capacity.ray, capacity.resources
    token, packed = uuid.uuid4().hex, ray.put(function)
    task = ray.remote(max_retries=0, **resources.options())(_run)
    slot = ray.remote(**resources.options())(_GpuSlot) if resources.gpus else None
    retries: deque[_Attempt] = deque()
    idle: list[Any] = []
    failed_starts = 0
    # What each reference stands for: an attempt (None while an actor starts) and the actor, if any.
    running: dict[Any, tuple[_Attempt | None, Any]] = {}
    try:
        while queue or retries or any(attempt for attempt, _ in running.values()):
            # More than fit, so that no worker waits for the driver and an autoscaler sees demand.
            window = 2 * capacity.slots() + 2
            # An idle actor always gets a task. When GPUs are lost, actors that wait for one may fill the window.
            while (queue or retries) and (idle or len(running) < min(window, limit or window)):
                if slot and not idle:
                    if sum(not attempt for attempt, _ in running.values()) >= len(queue) + len(retries):
                        break
                    actor = slot.remote()
                    running[actor.ready.remote()] = (None, actor)
                    continue
                attempt = retries.popleft() if retries else _Attempt(queue.popleft())
                actor = idle.pop() if slot else None
                submit = actor.run if actor else task
                running[submit.remote(token, packed, attempt.item, attempt.losses > 0)] = (attempt, actor)
            for reference in ray.wait(list(running), timeout=1)[0]:
                finished, actor = running.pop(reference)
                idle += [actor] if actor else []
                try:
                    result = ray.get(reference)
                except ray.exceptions.RayError as error:
                    # A lost node takes all the actors that were waiting for it.
                    failed_starts += not finished
                    if isinstance(error, ray.exceptions.RayTaskError) or failed_starts > WORKER_LOSSES * window:
                        raise
                    idle = [other for other in idle if other is not actor]
                    if finished:
                        finished.worker_lost(error)
                        retries.append(finished)
                else:
                    if isinstance(result, QuintainError):
                        raise result
                    if finished:
                        yield finished.item, result
    finally:
        if ray.is_initialized():
            # Cancelling a task in the moment that it ends can crash Ray's driver, so short ones are left to finish.
            unfinished = ray.wait(list(running), num_returns=len(running), timeout=1)[1] if running else []
            for reference, (_, actor) in running.items():
                if actor:
                    ray.kill(actor)
                elif reference in unfinished:
                    ray.cancel(reference, force=True)
            for actor in idle:
                ray.kill(actor)
