"""Calls one UDF on a batch of rows, and finds the row that caused a failure."""

import faulthandler
import os
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from quintain import commands
from quintain.engine.udfs import values
from quintain.engine.udfs.udf import StartOver, Udf
from quintain.engine.udfs.values import RowFailed, WrongValue
from quintain.errors import QuintainError
from quintain.table.retries import StorageError

_ENGINE = os.path.dirname(os.path.dirname(__file__))


@dataclass
class BatchResult:
    arrays: list[pa.Array]
    # What went wrong, by place in the batch. These rows are null.
    errors: dict[int, str] = field(default_factory=dict)


Call = Callable[[list[pa.Array]], BatchResult]


def nulls(udf: Udf, rows: int) -> list[pa.Array]:
    return [pa.nulls(rows, output.type) for output in udf.outputs]


def smallest_calls(udf: Udf, inputs: Sequence[pa.Array]) -> list[int]:
    """Returns where each row begins, and the end. With `by=` it is each group, whose number is the last input."""
    if udf.by:
        return np.flatnonzero(np.diff(inputs[-1].to_numpy(), prepend=-1, append=-1)).tolist()
    return list(range(len(inputs[0]) + 1))


def in_slices(call: Call, inputs: Sequence[pa.Array], bounds: Sequence[int], smallest: bool = True) -> BatchResult:
    """Calls with the rows between each two bounds in turn, and joins the results."""
    results, errors = [], {}
    for start, stop in pairwise(bounds):
        try:
            results.append(call([column.slice(start, stop - start) for column in inputs]))
        except RowFailed as error:
            row = start + (error.row or 0) if smallest or error.row is not None else None
            raise type(error)(error.message, row) from error.__cause__
        errors.update({start + row: message for row, message in results[-1].errors.items()})
    columns = zip(*(result.arrays for result in results), strict=True)
    return BatchResult([pa.concat_arrays(list(column)) for column in columns], errors)


def describe_failure(udf: Udf, error: RowFailed, row: str, table: str, where: str | None) -> QuintainError:
    if udf.built_in:  # which the user did not write, and whose command may have no --on-error
        fix = "Correct that row, or delete it."
        if "tokens" in udf.roles.values():
            fix = f"To leave such rows null, run: {commands.recorded(udf.command, table, where=where, on_error='null')}"
        return QuintainError(f"{udf.command[0]} failed on {row}:\n{error.message}\nFinished work is kept. {fix}")
    if isinstance(error, WrongValue):
        return QuintainError(f"On {row}, the UDF {udf.name} {error.message}. Fix the UDF or its declared type.")
    return QuintainError(
        f"The UDF {udf.name} failed on {row}:\n{error.message}\n"
        "Finished work is kept. Fix the UDF, or leave such rows null with --on-error null."
    )


def users_traceback(error: BaseException) -> str:
    if isinstance(error, QuintainError):  # a built-in UDF's word on bad input
        return str(error)
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith((_ENGINE, "<frozen"))]
    return "".join(report.format()).rstrip()


class Watchdog:
    """Ends this process if one call takes over `timeout` seconds, even inside C code that holds the GIL."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._due = 0.0

    def feed(self) -> None:
        # Setting the timer costs far more than a quick UDF, so it is set with some slack, and seldom.
        if self._timeout and (now := time.monotonic()) >= self._due:
            slack = min(1.0, self._timeout / 10)
            self._due = now + slack
            faulthandler.dump_traceback_later(self._timeout + slack, exit=True, file=2)

    def rest(self) -> None:
        if self._timeout:
            self._due = 0.0
            faulthandler.cancel_dump_traceback_later()


class Caller:
    """A UDF, set up once. If `lenient`, a row that raises becomes null; otherwise it stops the task.

    That holds for `SystemExit` and for a panic in a Rust library too, neither of which is an `Exception`.
    """

    def __init__(self, udf: Udf, lenient: bool, timeout: float | None) -> None:
        self._udf, self._lenient, self._watchdog = udf, lenient, Watchdog(timeout)
        try:
            self._function = udf.set_up()
        except (StorageError, KeyboardInterrupt):
            raise
        except BaseException as error:
            raise QuintainError(f"The UDF {udf.name} failed to start:\n{users_traceback(error)}") from error

    def __call__(self, inputs: list[pa.Array]) -> BatchResult:
        try:
            if not self._udf.batched:
                return self._rows(inputs)
            if self._udf.by:
                return in_slices(self._batch, inputs[:-1], smallest_calls(self._udf, inputs))
            if (size := self._udf.batch_size) and (rows := len(inputs[0])) > size:
                return in_slices(self._batch, inputs, [*range(0, rows, size), rows], smallest=size == 1)
            return self._batch(inputs)
        finally:
            self._watchdog.rest()

    def _failed(self, error: BaseException, row: int) -> str:
        if not self._lenient:
            raise RowFailed(users_traceback(error), row) from error
        return users_traceback(error)

    def _rows(self, inputs: list[pa.Array]) -> BatchResult:
        called = np.ones(len(inputs[0]), bool)
        for column, nullable in zip(inputs, self._udf.nullable, strict=True):
            if column.null_count and not nullable:
                called &= column.is_valid().to_numpy(zero_copy_only=False)
        results: list[Any] = [None] * len(called)
        errors, function, feed = {}, self._function, self._watchdog.feed
        rows = zip(*(column.to_pylist() for column in inputs), strict=True)
        for row, (wanted, arguments) in enumerate(zip(called.tolist(), rows, strict=True)):
            if wanted:
                feed()
                try:
                    results[row] = function(*arguments)
                except KeyboardInterrupt:
                    raise
                except BaseException as error:
                    errors[row] = self._failed(error, row)
        self._watchdog.rest()  # converting is no row's time, and Arrow may import pandas for it
        return BatchResult(values.from_rows(self._udf, results), errors)

    def _batch(self, inputs: list[pa.Array]) -> BatchResult:
        rows = len(inputs[0])
        self._watchdog.feed()
        try:
            result = self._function(*inputs)
        except (StartOver, StorageError, KeyboardInterrupt):
            raise
        except BaseException as error:
            if rows == 1 or self._udf.by:
                return BatchResult(nulls(self._udf, rows), dict.fromkeys(range(rows), self._failed(error, 0)))
            failure = error
        else:
            if not self._udf.by:  # for a small group, stopping the timer would cost more than the call
                self._watchdog.rest()
            return (
                result if isinstance(result, BatchResult) else BatchResult(values.from_batch(self._udf, result, rows))
            )
        one_by_one = in_slices(self._batch, inputs, range(rows + 1))
        if not self._lenient:  # no row fails alone, yet the user must hear of it
            raise RowFailed(users_traceback(failure), None) from failure
        return one_by_one
