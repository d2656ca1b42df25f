"""A second run never discards the first one's values, unless it is told to."""

import re
import shlex

import lance
import pyarrow as pa
import pytest

import quintain as qt
from quintain.table.snapshot import Snapshot
from tests.support import cli, read


@qt.udf(pa.int64())
def scaled(n: int, *, by=1):
    return n * by if n < 30 else None


def ways_on(call):
    with pytest.raises(qt.QuintainError, match="would discard") as refusal:
        call()
    return re.findall(r": (quintain.*)", str(refusal.value))


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_changed_udf_under_a_narrower_filter_is_refused_before_any_work(table, dry_run):
    version = qt.backfill(table, scaled, workers=0).version
    everywhere, replacing = ways_on(
        lambda: qt.backfill(table, scaled.bind(by=2), where="n < 5", dry_run=dry_run, workers=0)
    )
    assert everywhere.endswith("scaled.bind(by=2))") and replacing.endswith("where='n < 5', replace=True)")
    assert lance.dataset(table).version == version and not qt.status(table)["backfills"]


def test_a_narrower_filter_that_loses_no_value_needs_no_permission(table):
    qt.backfill(table, scaled, workers=0)
    assert qt.backfill(table, scaled.bind(by=2), where="n < 3", sample=2, workers=0).sample
    qt.backfill(table, scaled.bind(by=2), where="n < 30", workers=0)
    assert read(table, "scaled")[29] == 58


@pytest.mark.parametrize("way", [0, 1])
def test_both_ways_on_run_as_printed_and_the_first_keeps_every_filter(table, way):
    for where in ("n = 1", "n = 2"):
        qt.derive(table, "more", "n + 1", where=where, workers=0)
    command = ways_on(lambda: qt.derive(table, "more", "n + 10", where="n = 2", workers=0))[way]
    cli(*shlex.split(command)[1:], "--workers", 0)
    assert read(table, "more")[:4] == [None, None if way else 11, 12, None]
    assert Snapshot(table).provenance["more"].where == ["n = 1", "n = 2"][way:]


def test_tokens_may_follow_an_edit_of_some_rows_but_not_lose_any_of_those(table):
    qt.tokenize(table, workers=0)
    qt.clean(table, where="n < 20", workers=0)
    assert ways_on(lambda: qt.tokenize(table, where="n < 5", workers=0))[0].endswith("--where 'n < 20'")
    qt.tokenize(table, where="n < 20", workers=0)
    assert read(table, "n_tokens").count(None) == 20


def test_steps_over_all_rows_are_refused_too(table):
    qt.dedup(table, workers=0)
    qt.derive(table, "place", "rank() OVER (ORDER BY n)", where="n < 20", workers=0)
    assert "--replace" in ways_on(lambda: qt.dedup(table, where="n < 5", workers=0))[1]
    ways_on(lambda: qt.derive(table, "place", "rank() OVER (ORDER BY n)", where="n > 10", workers=0))
