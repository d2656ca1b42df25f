"""A pool of threads for a generator, which may be closed as late as the interpreter's exit."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def thread_pool(count: int, name: str) -> Iterator[ThreadPoolExecutor]:
    # Python empties modules as it exits, so this one's `sys` may be gone by then.
    threads, is_exiting = ThreadPoolExecutor(count, thread_name_prefix=name), sys.is_finalizing
    try:
        yield threads
    finally:
        if not is_exiting():  # otherwise the threads have ended, and the modules that `shutdown` needs are empty
            threads.shutdown(cancel_futures=True)
