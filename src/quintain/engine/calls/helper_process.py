"""Calls a library in a small process of its own, so that a hang or a crash in compiled code costs only that call.

Nothing else can interrupt compiled code. The process imports only what the function needs, and not the user's script.
"""

import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from quintain.errors import FatalError


class TimedOut(Exception):
    pass


class Crashed(Exception):
    pass


class HelperProcess:
    """Runs the function that `make` returns. Both `make` and the function's arguments must pickle."""

    def __init__(self, make: Callable[[], Callable[..., Any]], timeout: float) -> None:
        """`timeout` is in seconds for each call; 0 for no limit."""
        self._make, self._timeout = make, timeout
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._pipe)
        try:
            self._pipe.send((self._make, self._timeout))
            self._pipe.recv()
        except (EOFError, OSError):
            self._stop()
            raise FatalError("A helper process failed to start. Its own message, above, says why.") from None

    def __call__(self, *arguments: Any) -> Any:
        if not self._stop.alive:
            self._start()
        began = time.monotonic()
        try:
            self._pipe.send(arguments)
            return self._pipe.recv()
        except (EOFError, OSError):
            self._stop()
            raise (TimedOut if 0 < self._timeout <= time.monotonic() - began else Crashed) from None
        except BaseException:  # such as Ctrl-C. The answer on its way must not be taken for the next call's.
            self._stop()
            raise


def _stop(process: subprocess.Popen[bytes], pipe: Connection) -> None:
    pipe.close()
    process.kill()
    process.wait()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # With no handler, the alarm ends this process, even if its parent has been killed meanwhile.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    make, timeout = pipe.recv()
    function, result = make(), None
    while True:
        try:
            pipe.send(result)
            arguments = pipe.recv()
        except (EOFError, OSError):
            return
        signal.setitimer(signal.ITIMER_REAL, timeout)
        result = function(*arguments)
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
