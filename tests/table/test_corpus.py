"""The rules for the corpus's rows, text and tokens. `test_every_reader.py` shows that all readers follow them."""

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import quintain as qt
from quintain.table.corpus import Corpus, parent_state
from quintain.table.snapshot import Snapshot
from tests.streaming.tables import steps_of
from tests.support import append, make_table, read, states

HERE = {"workers": 0}


def flag(name, marks):
    return qt.udf(pa.bool_(), name=name, inputs=["n"], role="flag", version=1)(marks)


def edit(name, source="text"):
    return qt.udf(pa.string(), name=name, inputs=[source], role="edited_text", version=1)(lambda text: f"{name} {text}")


def rows_of(table, where=None):
    corpus = Corpus.of(Snapshot(table), where)
    corpus.require_current()
    return corpus.table.dataset.to_table(["n"], corpus.where)[0].to_pylist()


@pytest.mark.parametrize("seed", range(3))
def test_on_a_large_table_the_rows_and_the_counts_are_those_of_a_plain_model(tmp_path, seed):
    table, (first, second, third) = (
        make_table(tmp_path / "t", 20_000, 9000),
        np.random.default_rng(seed).integers(2, 9, 3),
    )
    qt.backfill(table, flag("a", lambda n: None if n % 11 == 0 else bool(n % first == 0)), **HERE)
    qt.backfill(table, flag("Odd name", lambda n: bool(n % second == 1)), where="n >= 5000", **HERE)
    lance.dataset(table).create_scalar_index("a", "BITMAP")
    lance.dataset(table).delete("n % 13 = 0")

    def reason(n):
        marks = {
            "the filter": n % third == 2,
            "a": n % 11 and n % first == 0,
            "Odd name": n >= 5000 and n % second == 1,
        }
        return next((name for name, marked in marks.items() if marked), None)

    reasons, where = {n: reason(n) for n in range(20_000) if n % 13}, f"n % {third} <> 2"
    kept = [n for n, why in reasons.items() if not why]
    assert pq.read_table(qt.export(table, tmp_path / "out", where=where, **HERE).files)["n"].to_pylist() == kept
    left_out = Corpus.of(Snapshot(table), where).left_out()
    assert left_out == {name: list(reasons.values()).count(name) for name in ("the filter", "a", "Odd name")}


def test_a_flag_is_incomplete_only_for_the_rows_that_it_is_due_for(table):
    qt.backfill(table, flag("is_odd", lambda n: n % 2 == 1), where="n < 4 OR n > 44", **HERE)
    append(table, 40, 43)
    assert rows_of(table) == [0, 2, *range(4, 43)]
    append(table, 43, 47)
    with pytest.raises(qt.QuintainError, match='"is_odd" is missing for 2 rows'):
        rows_of(table)
    assert rows_of(table, "n < 3") == [0, 2]


@pytest.mark.parametrize("where", [None, "n < 20"])
def test_a_row_on_which_a_flag_failed_is_left_out(table, where):
    qt.backfill(table, flag("is_bad", lambda n: 1 / (n - 3) == 1), where=where, on_error="null", **HERE)
    assert rows_of(table) == [0, 1, 2, *range(5, 40)]


def test_a_column_for_the_unflagged_rows_serves_without_a_filter(table, tmp_path):
    qt.backfill(table, flag("is_odd", lambda n: n % 2 == 1), **HERE)
    qt.clean(table, where="NOT is_odd", **HERE)
    qt.tokenize(table, **HERE)
    assert qt.Stream(table).stats.documents == qt.export(table, tmp_path / "out", **HERE).rows == 20
    with pytest.raises(qt.QuintainError, match="computed only where"):
        qt.export(table, tmp_path / "all", keep_flagged=True, **HERE)


def test_if_flags_leave_nothing_the_error_says_so(table, tmp_path):
    qt.backfill(table, flag("is_odd", lambda n: n % 2 == 1), **HERE)
    qt.tokenize(table, **HERE)
    for reader in (qt.Stream, lambda table, where: qt.export(table, tmp_path / "out", where=where, **HERE)):
        with pytest.raises(qt.QuintainError, match=r"is flagged, by is_odd.*--keep-flagged"):
            reader(table, where="n = 3")


def test_tokens_follow_each_further_edit_unless_their_column_was_named(table):
    qt.tokenize(table, **HERE)
    qt.tokenize(table, text_column="text", prefix="raw_", **HERE)
    lengths = read(table, "n_tokens")
    for added, (name, source) in enumerate([("one", "text"), ("two", "one")], 1):
        qt.backfill(table, edit(name, source), **HERE)
        assert (states(table)["input_ids"], states(table)["raw_input_ids"]) == ("stale", "complete")
        qt.refresh(table, **HERE)
        assert read(table, "n_tokens") == [length + added for length in lengths]
    assert qt.Stream(table, column="raw_input_ids").stats.tokens == sum(lengths) + 40


def test_naming_the_text_makes_old_tokens_current_without_computing_them(table):
    qt.tokenize(table, **HERE)
    qt.backfill(table, edit("one"), **HERE)
    assert qt.tokenize(table, text_column="text", **HERE).rows == 0
    assert qt.Stream(table).stats.documents == 40


def test_of_two_edits_side_by_side_one_must_be_named(table, tmp_path):
    qt.tokenize(table, **HERE)
    qt.backfill(table, edit("left"), edit("right"), **HERE)
    for attempt in (
        lambda: qt.tokenize(table, **HERE),
        lambda: len(qt.Stream(table)),
        lambda: qt.export(table, tmp_path / "out", **HERE),
        lambda: qt.chunk(table, tmp_path / "chunks", **HERE),
    ):
        with pytest.raises(qt.QuintainError, match=r"left(,| or) right"):
            attempt()
    qt.tokenize(table, text_column="right", **HERE)
    assert qt.Stream(table).stats.documents == 40


def test_an_edit_whose_filter_needs_the_tokens_makes_no_circle(table):
    qt.tokenize(table, **HERE)
    qt.clean(table, where="n_tokens > 3", **HERE)
    assert set(states(table).values()) == {"complete"}
    with pytest.raises(qt.QuintainError, match="--prefix edited_"):
        len(qt.Stream(table, where="n_tokens > 3"))
    qt.tokenize(table, prefix="edited_", **HERE)
    assert len(qt.Stream(table, where="n_tokens > 3", column="edited_input_ids"))


def test_tokens_from_elsewhere_are_refused_after_an_edit_unless_named(tmp_path):
    lance.write_dataset(pa.table({"text": ["to a@b.org"], "input_ids": [[1, 2]]}), table := tmp_path / "t")
    qt.clean(table, **HERE)
    with pytest.raises(qt.QuintainError, match="not made from the edited text"):
        len(qt.Stream(table, eos_id=0))
    assert len(qt.Stream(table, eos_id=0, column="input_ids")) == 1


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("began_with_flagged", [False, True])
def test_a_saved_state_keeps_its_rows_and_tokens(table, order, began_with_flagged):
    sizes = {"seq_len": 8, "batch_size": 2, "order": order}
    qt.backfill(table, flag("is_odd", lambda n: n % 2 == 1), **HERE)
    qt.tokenize(table, **HERE)
    first = qt.Stream(table, keep_flagged=began_with_flagged, **sizes)
    state, expected = first.state_dict(step=2), steps_of(first)[2:]
    qt.backfill(table, flag("is_small", lambda n: n < 9), edit("one"), **HERE)
    (resumed := qt.Stream(table, **sizes)).load_state_dict(state)
    assert steps_of(resumed) == expected and resumed.state_dict(step=2)["fingerprint"] == state["fingerprint"]


def test_a_child_falls_behind_only_when_the_parents_corpus_changes(table, tmp_path):
    def state(name):
        return parent_state(Snapshot(tmp_path / name))

    qt.chunk(table, tmp_path / "usual", **HERE)
    qt.chunk(table, tmp_path / "as asked", keep_flagged=True, text_column="text", **HERE)
    qt.backfill(table, flag("is_huge", lambda n: n > 99), **HERE)
    assert state("usual") == "current"
    for change in (flag("is_odd", lambda n: n % 2 == 1), edit("one")):
        qt.backfill(table, change, **HERE)
        assert (state("usual"), state("as asked")) == ("behind", "current")
        assert qt.chunk(table, tmp_path / "usual", **HERE).rows == 20
        assert state("usual") == "current"
    assert pc.all(pc.starts_with(pa.array(read(tmp_path / "usual", "text")), "one ")).as_py()


def test_a_narrower_filter_removes_children_only_with_replace(table, tmp_path):
    qt.chunk(table, child := tmp_path / "child", **HERE)
    with pytest.raises(qt.QuintainError, match=r"children of 30 rows.*--replace"):
        qt.chunk(table, child, where="n < 10", **HERE)
    assert qt.chunk(table, child, where="n < 10", replace=True, **HERE).rows == 10


def test_after_an_edit_the_children_of_unchanged_rows_keep_their_columns(table, tmp_path):
    qt.chunk(table, child := tmp_path / "child", **HERE)
    qt.derive(child, "size", "length(text)", **HERE)
    qt.backfill(
        table, qt.udf(pa.string(), name="new", role="edited_text")(lambda text: text.replace("t 7 ", "")), **HERE
    )
    assert qt.chunk(table, child, **HERE).parents == 1
    assert read(child, "size").count(None) == 1
    with pytest.raises(qt.QuintainError, match=r"would lose their values in size.*--replace"):
        qt.chunk(table, child, columns=["n"], **HERE)
    assert qt.chunk(table, child, columns=["n"], replace=True, **HERE).parents == 40


def test_a_child_that_moved_with_its_parent_is_still_checked(tmp_path):
    qt.chunk(table := make_table(tmp_path / "old/t", 8, 8), tmp_path / "old/child", **HERE)
    qt.backfill(table, flag("is_odd", lambda n: n % 2 == 1), **HERE)
    (tmp_path / "old").rename(new := tmp_path / "new")
    with pytest.raises(qt.QuintainError, match=f"Run: quintain chunk {new}/t .*--out {new}/child"):
        qt.export(new / "child", tmp_path / "out", **HERE)


def test_a_window_that_reads_a_flag_does_not_turn_it_off(table):
    qt.backfill(table, flag("is_odd", lambda n: n % 2 == 1), **HERE)
    qt.derive(table, "top", "row_number() OVER (PARTITION BY is_odd ORDER BY n) <= 2", **HERE)
    assert rows_of(table, "top") == [0, 2]


def test_a_later_run_keeps_the_tokenizer(table):
    qt.tokenize(table, "google-bert/bert-base-uncased", **HERE)
    append(table, 40, 42)
    assert qt.tokenize(table, **HERE).rows == 2
    assert qt.tokenize(table, "gpt2", **HERE).rows == 42


def test_the_tokens_of_conversations_follow_the_edit_of_their_parts(tmp_path):
    columns = {"instruction": ["Ask ann@mail.org", "Ask email@example.com"], "output": ["I will."] * 2}
    lance.write_dataset(pa.table(columns), table := tmp_path / "t")
    qt.tokenize(table, chat=True, **HERE)
    qt.clean(table, text_column="instruction", **HERE)
    with pytest.raises(qt.QuintainError, match="before the text was edited"):
        len(qt.Stream(table))
    qt.refresh(table, **HERE)
    first, second = read(table, "input_ids")
    assert first == second and len(qt.Stream(table))
