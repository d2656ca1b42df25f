from itertools import groupby

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quintain.packers.concat import count_blocks, pieces


@given(st.lists(st.integers(1, 30), min_size=1), st.integers(1, 17), st.randoms(use_true_random=False))
def test_pieces_equal_cutting_the_line_token_by_token(lengths, seq_len, random):
    line = [segment for segment, length in enumerate(lengths) for _ in range(length)]
    blocks = list(range(count_blocks(len(line), seq_len)))
    random.shuffle(blocks)
    expected = [
        (place, segment, len(list(run)))
        for place, block in enumerate(blocks)
        for segment, run in groupby(line[block * seq_len : (block + 1) * seq_len])
    ]
    starts = np.array(blocks) * seq_len
    found = pieces(np.cumsum([0, *lengths]), starts, np.minimum(starts + seq_len, len(line)))
    assert list(zip(*found, strict=True)) == expected
