"""Chooses how a task calls a UDF: directly, in a child process, or as a service."""

from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

from quintain.engine.calls.caller import Caller
from quintain.engine.calls.isolation import IsolatedCaller
from quintain.engine.udfs.udf import Udf

# A slow UDF hands over its results this often, so that they can be saved.
_SECONDS_BETWEEN_RESULTS = 1.0


@dataclass
class Callers:
    """Sets each UDF up once on each worker."""

    lenient: bool
    timeout: float | None
    _ready: dict[Udf, Any] = field(default_factory=dict, init=False)

    def get(self, udf: Udf, after_loss: bool, task: ExitStack) -> Any:
        """If a worker died on the task's rows, the UDF may be at fault, so it runs in a child process for this task."""
        if after_loss and not udf.calls_service:
            return task.enter_context(
                closing(IsolatedCaller(udf, self.lenient, self.timeout, _SECONDS_BETWEEN_RESULTS))
            )
        if udf not in self._ready and udf.calls_service:
            from quintain.engine.calls.service import ServiceCaller

            self._ready[udf] = ServiceCaller(udf, self.lenient, self.timeout)
        elif udf not in self._ready:
            self._ready[udf] = Caller(udf, self.lenient, self.timeout, _SECONDS_BETWEEN_RESULTS)
        return self._ready[udf]
