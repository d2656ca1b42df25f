import lance
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quintain as qt
from quintain.explore.documents import compare
from tests.support import cli


@given(st.text("ab \n"), st.text("ab \n"))
def test_a_difference_holds_both_texts_whole(first, second):
    assert ["".join(pair[side] for pair in compare(first, second)) for side in (0, 1)] == [first, second]


def test_a_duplicate_is_shown_beside_its_survivor(tmp_path):
    text = " ".join(f"word{n}" for n in range(200))
    texts = [f"{text} old", f"{text} [bold]\x1b[2J", "other"]
    lance.write_dataset(pa.table({"id": [5, 6, 7], "text": texts}), table := tmp_path / "t")
    qt.dedup(table, near=True, workers=0)
    qt.tokenize(table, workers=0)
    shown = cli("show", table, 6)
    for part in (
        "is_dup: True",
        "dup_of: 5",
        "begins: word|0| word|1",
        "its survivor 5",
        "[bold]\\x1b[2J-]",
        "{+ old+}",
    ):
        assert part in shown
    assert "\x1b" not in shown
    assert cli("show", table, "--where", "NOT is_dup", "--limit", 9).count("is_dup: False") == 2
    assert len({cli("show", table, "--limit", 1, "--seed", seed) for seed in range(9)}) == 3
    with pytest.raises(qt.QuintainError, match="has the id '5 OR true'"):
        cli("show", table, "5 OR true")
