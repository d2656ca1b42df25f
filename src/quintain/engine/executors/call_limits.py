"""Divides a UDF's concurrency and rate limit among the tasks that run at once, so that both hold for all together."""

import math
from dataclasses import replace

from quintain.engine.executors.executor import Executor
from quintain.engine.udfs.udf import Udf

# By default a task gets at least this many calls at once, since it takes a CPU however little it does.
_CALLS_PER_TASK = 8


def limited_for(udf: Udf, executor: Executor) -> Executor:
    """Returns an executor that runs no more tasks at once than the UDF's limits can be divided among."""
    if not (udf.concurrency or udf.rate_limit) or executor.limit == 0 or executor.threads():
        return executor
    most = (udf.concurrency or math.inf) / (1 if executor.limit else _CALLS_PER_TASK)
    return replace(executor, limit=math.ceil(min(executor.count(), most)))


def divide(udf: Udf, executor: Executor, tasks: int) -> tuple[Udf, Executor]:
    """Returns the UDF with one task's share of its limits. Tasks in one process share them as they are."""
    if not (udf.concurrency or udf.rate_limit) or not executor.limit or executor.threads():
        return udf, executor
    count = max(min(executor.limit, tasks), 1)
    concurrency, rate = udf.concurrency and udf.concurrency // count, udf.rate_limit and udf.rate_limit / count
    return replace(udf, concurrency=concurrency, rate_limit=rate), replace(executor, limit=count)
