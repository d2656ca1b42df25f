import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quintain.streaming.order import Deal, lay_out


@given(st.integers(1, 5000), st.integers(1, 100_000), st.sampled_from([True, False, "documents"]), st.integers(0, 99))
def test_a_line_is_a_permutation_that_its_windows_cover(count, longest, shuffle, seed):
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    line = lay_out(lengths, shuffle, seed, 0)
    assert sorted(line.documents) == list(range(count))
    assert np.array_equal(np.diff(line.bounds), lengths[line.documents])
    assert (line.windows[0], line.windows[-1]) == (0, count)
    assert (np.diff(line.windows) > 0).all()


@given(st.integers(1, 50_000), st.integers(1, 9), st.integers(1, 1100), st.integers(0, 99))
def test_a_deal_gives_each_block_once_and_each_lane_in_sequence(tokens, seq_len, lanes, seed):
    deal = Deal(tokens, seq_len, lanes, seed, 0)
    blocks = deal.blocks_at(np.arange(deal.blocks))
    assert sorted(blocks) == list(range(-(-tokens // seq_len)))
    full = blocks[: tokens // seq_len]
    assert (full[lanes:] - full[:-lanes] == 1).all()


def test_the_size_of_a_slab_changes_no_order(monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 50, 200_000)
    whole = lay_out(lengths, True, 0, 0)
    monkeypatch.setattr("quintain.streaming.order.SLAB", 777)
    assert np.array_equal(lay_out(lengths, True, 0, 0).bounds, whole.bounds)


def test_a_large_table_is_read_in_runs_of_neighbouring_rows():
    line = lay_out(np.full(1_000_000, 1000), True, 0, 0)
    window = line.documents[line.windows[5] : line.windows[6]]
    assert len(window) > 40
    assert np.count_nonzero(np.diff(np.sort(window)) > 1) <= 5
    assert np.count_nonzero(np.diff(window) == 1) < 8
