"""`blocklist` and `decontaminate`, followed by a new choice of survivors where they have flagged one.

Readers leave out a blocked page and all duplicates of it. If one of those is on a site that is not blocked, it must
become the survivor, or its text would be lost from the corpus.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from quintain.columns.contamination import decontaminate as contamination
from quintain.columns.flagged import Flagged
from quintain.columns.web import blocklist as blocking
from quintain.duplicates.dedup import dedup, should_choose_again
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Call, steps_of

Arguments = ParamSpec("Arguments")


def _then_choosing_survivors(step: Callable[Arguments, Flagged]) -> Callable[Arguments, Flagged]:
    @functools.wraps(step)
    def run(*operands: Arguments.args, **options: Arguments.kwargs) -> Flagged:
        table: Any = operands[0] if operands else options["table"]
        before = Snapshot(table)
        done = step(*operands, **options)
        if not done.flagged or before.latest().stored_rows == before.stored_rows:
            return done
        cluster: dict[str, Any] = {name: options[name] for name in ("workers", "address", "wait") if name in options}
        for earlier in steps_of(Snapshot(table)):
            call = Call.parse(earlier.provenance.command) if earlier.provenance.udf == "dedup" else None
            if call and should_choose_again(Snapshot(table), earlier.columns[0]):
                as_before: dict[str, Any] = {**call.options, "where": earlier.where}
                chosen = dedup(table, **as_before, **cluster)
                done = dataclasses.replace(done, version=chosen.version)
        return done

    return run


blocklist = _then_choosing_survivors(blocking.blocklist)
decontaminate = _then_choosing_survivors(contamination.decontaminate)
