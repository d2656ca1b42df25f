"""Runs Quintain's own tasks on this machine's cores, so that small work does not wait for Ray to start.

Threads are enough because these tasks spend their time in Lance, Arrow and compiled kernels, outside the GIL. If the
work turns out to be long, the rest of it is left for Ray.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pyarrow as pa

# Beyond this many, the Python between the kernels would hold the threads up.
_MOST_THREADS = 8
# Threads run for this long before their speed is judged: the first tasks have to load the kernels.
_SECONDS_OBSERVED = 10.0
# Ray takes over if it would save more time than it takes to start.
_SECONDS_TO_START_RAY = 8.0
# It also takes over any work that has more than this left to go.
_SECONDS_WORTH_RAY = 60.0


def count(limit: int | None) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, limit or _MOST_THREADS, _MOST_THREADS)


def run(function: Any, queue: deque[Any], count: int) -> Iterator[tuple[Any, Any]]:
    """Yields items with their results, and leaves the rest in `queue` once that is worth starting Ray for."""
    own, began, cpu_began = threading.local(), time.monotonic(), time.process_time()
    done, cost_done, too_long = 0, 0.0, False
    running: dict[Future[Any], Any] = {}
    cancelled = threading.Event()

    def start_thread() -> None:
        own.function = replace(function)
        own.function.cancelled = cancelled

    with ThreadPoolExecutor(count, "quintain-task", start_thread) as threads, ExitStack() as on_exit:
        on_exit.callback(cancelled.set)
        while running or (queue and not too_long):
            # Few at first, since tasks that hold the GIL would only slow each other.
            while queue and len(running) < min(count, 2 + done) and not too_long:
                item = queue.popleft()
                running[threads.submit(lambda each: own.function(each, False), item)] = item
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                done, cost_done = done + 1, cost_done + function.cost(running[future])
                yield running.pop(future), future.result()
            if (spent := time.monotonic() - began) > _SECONDS_OBSERVED:
                left = spent * sum(map(function.cost, queue)) / (cost_done or 1)
                idle = 1 - (time.process_time() - cpu_began) / (spent * count)
                too_long = too_long or left > _SECONDS_WORTH_RAY or left * idle > _SECONDS_TO_START_RAY
    # The allocators keep what the threads have freed, which would add to the next stage's memory.
    for pool in (pa.default_memory_pool(), pa.system_memory_pool()):
        pool.release_unused()
