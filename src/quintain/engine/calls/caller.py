"""Calls one UDF on a batch of rows, and finds the row that caused a failure."""

import faulthandler
import math
import os
import re
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from quintain import commands
from quintain.engine.calls import values
from quintain.engine.calls.scrubbing import scrub_in_place, scrubbed
from quintain.engine.calls.values import BatchResult, ExplainedFailure, RowFailed, WrongValue
from quintain.engine.udfs.udf import StartOver, Udf
from quintain.errors import FatalError, QuintainError
from quintain.progress import say

_ENGINE = os.path.dirname(os.path.dirname(__file__))
_PLUMBING = re.compile("^<frozen|/tenacity/|/concurrent/futures/")


# It may return the results of only the first rows.
Call = Callable[[list[pa.Array]], BatchResult]


def nulls(udf: Udf, rows: int) -> list[pa.Array]:
    return [pa.nulls(rows, pa.large_list(each.type) if udf.yields else each.type) for each in udf.outputs]


def concatenate(results: Sequence[BatchResult]) -> BatchResult:
    if len(results := [each for each in results if each.arrays]) == 1:
        return results[0]
    starts = accumulate(map(len, results), initial=0)
    errors = {
        start + row: text for start, each in zip(starts, results, strict=False) for row, text in each.errors.items()
    }
    return BatchResult(
        [pa.concat_arrays(list(c)) for c in zip(*(each.arrays for each in results), strict=True)], errors
    )


def called_rows(udf: Udf, inputs: Sequence[pa.Array]) -> np.ndarray:
    """Marks the rows that a per-row UDF is called for: those without a null that it did not ask for."""
    called = np.ones(len(inputs[0]), bool)
    for column, nullable in zip(inputs, udf.nullable, strict=True):
        if column.null_count and not nullable:
            called &= column.is_valid().to_numpy(zero_copy_only=False)
    return called


def _stops_the_run(error: BaseException) -> bool:
    """Whether an error is no row's failure. A handler of SIGTERM, such as Ray's, raises inside whatever is running."""
    handler = getattr(signal.getsignal(signal.SIGTERM), "__code__", None)
    is_signal = any(frame.f_code is handler for frame, _ in traceback.walk_tb(error.__traceback__))
    return is_signal or isinstance(error, FatalError | KeyboardInterrupt)


def set_up(udf: Udf) -> Callable[..., Any]:
    try:
        return udf.set_up()
    except BaseException as error:
        if _stops_the_run(error):
            raise
        raise QuintainError(f"The UDF {udf.name} failed to start:\n{users_traceback(error, udf)}") from error


def smallest_calls(udf: Udf, inputs: Sequence[pa.Array]) -> list[int]:
    """Returns where each row begins, and the end. With `by=` it is each group, whose number is the last input."""
    if udf.by:
        return np.flatnonzero(np.diff(inputs[-1].to_numpy(), prepend=-1, append=-1)).tolist()
    return list(range(len(inputs[0]) + 1))


def in_slices(
    call: Call, inputs: Sequence[pa.Array], bounds: Sequence[int], smallest: bool = True, seconds: float = math.inf
) -> BatchResult:
    """Calls with the rows between each two bounds in turn, for about `seconds` at most, and joins the results."""
    results, deadline = [], time.monotonic() + seconds
    for start, stop in pairwise(bounds):
        try:
            results.append(call([column.slice(start, stop - start) for column in inputs]))
        except RowFailed as error:
            error.row = start + (error.row or 0) if smallest or error.row is not None else None
            error.before = concatenate([*results, error.before or BatchResult([])])
            raise
        if len(results[-1]) < stop - start or time.monotonic() > deadline:
            break
    return concatenate(results)


def for_all_rows(call: Call, inputs: list[pa.Array]) -> BatchResult:
    """Calls again with the remaining rows, for as long as a call returns early."""
    results, done = [], 0
    while done < len(inputs[0]):
        results.append(in_slices(call, inputs, [done, len(inputs[0])], smallest=False))
        done += len(results[-1])
    return concatenate(results)


def describe_failure(
    udf: Udf,
    error: RowFailed,
    row: str,
    table: str,
    where: str | None,
    or_else: str = "leave such rows null with --on-error null",
) -> QuintainError:
    error.message = scrubbed(error.message, udf)
    if udf.built_in:  # which the user did not write, and whose command may have no --on-error
        fix = "Correct that row, or delete it."
        if "tokens" in udf.roles.values():
            fix = f"To leave such rows null, run: {commands.recorded(udf.command, table, where=where, on_error='null')}"
        return QuintainError(f"{udf.command[0]} failed on {row}:\n{error.message}\nFinished work is kept. {fix}")
    if isinstance(error, WrongValue):
        return QuintainError(f"On {row}, the UDF {udf.name} {error.message}. Fix the UDF or its declared type.")
    return QuintainError(
        f"The UDF {udf.name} failed on {row}:\n{error.message}\nFinished work is kept. Fix the UDF, or {or_else}."
    )


def users_traceback(error: BaseException, udf: Udf | None = None) -> str:
    """Describes an error without Quintain's own frames, and without secrets."""
    scrub_in_place(error, udf)
    if isinstance(error, QuintainError):  # a built-in UDF's word on bad input
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [f for f in report.stack if not (f.filename.startswith(_ENGINE) or _PLUMBING.search(f.filename))]
    return scrubbed("".join(report.format()).rstrip(), udf)


class Watchdog:
    """Ends this process if one call takes over `timeout` seconds, even inside C code that holds the GIL."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._due = 0.0

    def feed(self) -> float:
        """Starts the time for the next call, and returns the present time."""
        # Setting the timer costs far more than a quick UDF, so it is set with some slack, and seldom.
        if (now := time.monotonic()) >= self._due and self._timeout:
            slack = min(1.0, self._timeout / 10)
            self._due = now + slack
            faulthandler.dump_traceback_later(self._timeout + slack, exit=True, file=2)
        return now

    def rest(self) -> None:
        if self._timeout:
            self._due = 0.0
            faulthandler.cancel_dump_traceback_later()


class Caller:
    """A UDF, set up once. If `lenient`, a row that raises becomes null; otherwise it stops the task.

    That holds for `SystemExit` and for a panic in a Rust library too, neither of which is an `Exception`.
    """

    def __init__(self, udf: Udf, lenient: bool, timeout: float | None, seconds: float = math.inf) -> None:
        """After about `seconds`, a call returns the results of the rows so far."""
        self._udf, self._lenient, self._watchdog, self._seconds = udf, lenient, Watchdog(timeout), seconds
        self._function, self._has_explained = set_up(udf), udf.built_in

    def __call__(self, inputs: list[pa.Array]) -> BatchResult:
        try:
            if not self._udf.batched:
                return self._rows(inputs)
            if self._udf.by:
                return in_slices(self._batch, inputs[:-1], smallest_calls(self._udf, inputs))
            if (size := self._udf.batch_size) and (rows := len(inputs[0])) > size:
                return in_slices(self._batch, inputs, [*range(0, rows, size), rows], size == 1, self._seconds)
            return self._batch(inputs)
        finally:
            self._watchdog.rest()

    def _rows(self, inputs: list[pa.Array]) -> BatchResult:
        results: list[Any] = []
        errors, function, feed, deadline = {}, self._function, self._watchdog.feed, time.monotonic() + self._seconds
        rows = zip(*(column.to_pylist() for column in inputs), strict=True)
        for row, (wanted, arguments) in enumerate(zip(called_rows(self._udf, inputs).tolist(), rows, strict=True)):
            if feed() > deadline and row:
                break
            try:
                results.append(function(*arguments) if wanted else None)
            except BaseException as error:
                if _stops_the_run(error):
                    raise
                if not self._lenient:
                    self._watchdog.rest()
                    failure = RowFailed(users_traceback(error, self._udf), row)
                    failure.before = BatchResult(values.from_rows(self._udf, results))
                    raise failure from error
                errors[row] = users_traceback(error, self._udf)
                results.append(error.value if isinstance(error, ExplainedFailure) else None)
        self._watchdog.rest()  # converting is no row's time, and Arrow may import pandas for it
        return BatchResult(values.from_rows(self._udf, results), errors)

    def _batch(self, inputs: list[pa.Array]) -> BatchResult:
        rows = len(inputs[0])
        self._watchdog.feed()
        try:
            result = self._function(*inputs)
        except BaseException as error:
            if isinstance(error, StartOver) or _stops_the_run(error):
                raise
            if rows > 1 and not self._udf.by:
                failure = error
            elif self._lenient:
                return BatchResult(
                    nulls(self._udf, rows), dict.fromkeys(range(rows), users_traceback(error, self._udf))
                )
            else:
                raise RowFailed(users_traceback(error, self._udf), 0) from error
        else:
            if not self._udf.by:  # for a small group, stopping the timer would cost more than the call
                self._watchdog.rest()
            return (
                result if isinstance(result, BatchResult) else BatchResult(values.from_batch(self._udf, result, rows))
            )
        if not self._has_explained:
            self._has_explained = True
            say(
                f"The UDF {self._udf.name} failed on a batch of {rows:,} rows, so it is called on each alone, to "
                "find the row. To try the batch again instead, give it retries=."
            )
        one_by_one = in_slices(self._batch, inputs, range(rows + 1))
        if not self._lenient:  # no row fails alone, yet the user must hear of it
            (together := RowFailed(users_traceback(failure, self._udf), None)).before = one_by_one
            raise together from failure
        return one_by_one
