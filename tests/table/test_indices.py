"""An index of a computed column never lies, and is never lost."""

import lance
import numpy as np
import pyarrow as pa
import pytest
from lance.indices import IndexConfig

import quintain as qt
from quintain.engine.maintenance.compaction import compact
from quintain.table import indices
from quintain.table.snapshot import Snapshot
from tests.support import append, make_table


@qt.udf(pa.bool_())
def odd(n: int, *, rest=1):
    return n % 2 == rest


@qt.udf({"word": pa.string(), "pair": pa.struct({"x": pa.int64()}), "tags": pa.list_(pa.int64())})
def several(n: int, *, shift=0):
    return f"Words{n + shift}", {"x": n + shift}, [n + shift]


def vectors(length):
    @qt.udf(pa.list_(pa.float32(), length))
    def vector(n: int):
        return np.random.default_rng(n).random(length)

    return vector


def run(table, *udfs, **options):
    return qt.backfill(table, *udfs, workers=0, **options)


def described(table):
    found = lance.dataset(table).describe_indices()
    return {index.name: (index.index_type, index.field_names, index.details) for index in found}


def count(table, where):
    return lance.dataset(table).count_rows(where)


def index_before_backfill(table):
    run(table, odd)
    lance.dataset(table).create_scalar_index("odd", "BITMAP", "mine")
    append(table, 40, 50)
    lance.dataset(table).optimize.optimize_indices()


@pytest.mark.parametrize("stable", [False, True])
def test_an_index_that_was_updated_before_the_backfill_is_true_after_it_and_after_compaction(tmp_path, stable):
    index_before_backfill(table := make_table(tmp_path / "t", 40, 10, enable_stable_row_ids=stable))
    assert run(table, odd).version == lance.dataset(table).version
    assert count(table, "odd") == 25 and list(described(table)) == ["mine"]
    compact(table, workers=0)
    assert count(table, "odd") == 25 and count(table, "odd IS NULL") == 0 and list(described(table)) == ["mine"]


def test_a_backfill_of_rows_that_no_index_covers_builds_none(table):
    run(table, odd)
    lance.dataset(table).create_scalar_index("odd", "BITMAP")
    append(table, 40, 50)
    version = lance.dataset(table).version
    assert run(table, odd).version == version + 1 and count(table, "odd") == 25


def test_indices_keep_their_names_and_parameters_under_a_wider_filter_and_a_redo(table):
    run(table, several, where="n < 5")
    dataset = lance.dataset(table)
    dataset.create_scalar_index("word", "INVERTED", "words", stem=False, with_position=True, max_token_length=None)
    for field, kind in [("word", "NGRAM"), ("word", "BLOOMFILTER"), ("pair.x", "BTREE"), ("tags", "LABEL_LIST")]:
        dataset.create_scalar_index(field, kind, kind)
    dataset.create_scalar_index("word", IndexConfig("zonemap", {"rows_per_zone": 7}), "zones")
    before = described(table)
    for shift in (0, 100):
        run(table, several.bind(shift=shift))
        assert described(table) == before
        assert count(table, f"pair.x = {30 + shift}") == count(table, f"array_has_any(tags, [{30 + shift}])") == 1
        assert lance.dataset(table).to_table(["n"], full_text_query=f"words{30 + shift}")["n"].to_pylist() == [30]
    assert lance.dataset(table).stats.index_stats("zones")["indices"][0]["rows_per_zone"] == 7


@pytest.mark.parametrize(
    ("kind", "options"), [("IVF_HNSW_SQ", {"m": 8}), ("IVF_PQ", {"num_sub_vectors": 4, "num_bits": 4})]
)
def test_a_vector_index_survives_vectors_of_another_length(tmp_path, kind, options):
    run(table := make_table(tmp_path / "t", 300, 100), vectors(8))
    lance.dataset(table).create_index("vector", kind, "near", "cosine", num_partitions=2, **options)
    before = described(table)
    run(table, vectors(16))
    assert described(table) == before
    nearest = {"column": "vector", "q": vectors(16)(7), "k": 1, "refine_factor": 50, "nprobes": 2}
    assert lance.dataset(table).to_table(["n"], nearest=nearest)["n"].to_pylist() == [7]


def test_an_index_that_does_not_fit_the_new_type_goes_with_a_note(table, capsys):
    run(table, qt.udf(pa.string(), name="value")(lambda n: str(n)))
    lance.dataset(table).create_scalar_index("value", "INVERTED", "words")
    run(table, qt.udf(pa.int64(), name="value")(lambda n: n))
    assert not described(table) and "index words is gone" in capsys.readouterr().err


@pytest.mark.parametrize("udf", [odd, odd.bind(rest=0)])
def test_a_kill_after_the_commit_leaves_no_wrong_index_and_the_next_run_builds_it(table, monkeypatch, udf):
    index_before_backfill(table)

    def killed(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(indices, "repair", killed)
        run(table, udf)
    assert count(table, "odd") == 25
    qt.refresh(table, workers=0)
    assert count(table, "odd") == 25 and list(described(table)) == ["mine"]


@pytest.fixture
def lying(table, monkeypatch):
    index_before_backfill(table)
    with monkeypatch.context() as earlier:
        earlier.setattr(indices, "set_aside", lambda *arguments: False)
        earlier.setattr(indices, "repair", lambda table, columns: table)
        run(table, odd)
    assert count(table, "odd") == 20
    return table


def test_an_index_that_already_lies_misleads_no_filter(lying):
    snapshot = Snapshot(lying)
    assert snapshot.dataset.count_rows("odd") == len(snapshot.positions("odd")) == 25
    assert len(snapshot.offsets(4, "odd")) == snapshot.dataset.get_fragment(4).count_rows("odd") == 5
    assert qt.delete(lying, where="odd", workers=0).rows == 25


def test_refresh_mends_an_index_that_already_lies(lying):
    qt.refresh(lying, workers=0)
    assert count(lying, "odd") == 25 and list(described(lying)) == ["mine"]
