import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quintain.streaming.planning.order import interleave, shuffle_documents


@given(st.integers(1, 5000), st.integers(1, 100_000), st.sampled_from([True, False, "documents"]), st.integers(0, 99))
def test_an_order_is_a_permutation_that_its_windows_cover(count, longest, shuffle, seed):
    lengths = np.random.default_rng(seed).integers(1, longest + 1, count)
    order = shuffle_documents(lengths, shuffle, seed, 0)
    assert sorted(order.documents) == list(range(count))
    assert np.array_equal(np.diff(order.bounds), lengths[order.documents])
    assert (order.windows[0], order.windows[-1]) == (0, count)
    assert (np.diff(order.windows) > 0).all()


@given(st.integers(1, 50_000), st.integers(1, 9), st.integers(1, 1100), st.integers(0, 99))
def test_interleaving_gives_each_block_once_and_each_lane_in_sequence(tokens, seq_len, lanes, seed):
    blocks = interleave(np.arange(-(-tokens // seq_len)), tokens // seq_len, lanes, seed, 0)
    assert sorted(blocks) == list(range(-(-tokens // seq_len)))
    full = blocks[: tokens // seq_len]
    assert (full[lanes:] - full[:-lanes] == 1).all()


def test_the_size_of_a_slice_changes_no_order(monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 50, 200_000)
    whole = shuffle_documents(lengths, True, 0, 0)
    monkeypatch.setattr("quintain.streaming.planning.order.SLICE_SIZE", 777)
    assert np.array_equal(shuffle_documents(lengths, True, 0, 0).bounds, whole.bounds)


def test_a_large_table_is_read_in_runs_of_neighbouring_rows():
    order = shuffle_documents(np.full(1_000_000, 1000), True, 0, 0)
    window = order.documents[order.windows[5] : order.windows[6]]
    assert len(window) > 40
    assert np.count_nonzero(np.diff(np.sort(window)) > 1) <= 5
    assert np.count_nonzero(np.diff(window) == 1) < 8
