import unicodedata

import numpy as np
import pyarrow as pa
from datasketch import LeanMinHash, MinHash
from hypothesis import given, settings
from hypothesis import strategies as st

from quintain.columns.hashes.shingles import shingles
from quintain.columns.hashes.signatures import sign

PIECES = ["a", "B", "b", "é", "e\u0301", "ß", "SS", "Ω", "ω", "ﬁ", "fi", "7", " ", "  ", ", ", "\n", "-", "日", "本"]


def slow_words(text):
    spaced = "".join(
        f" {each} " if each in "日本" else each if each.isalnum() or each == "\u0301" else " " for each in text
    )
    return unicodedata.normalize("NFKD", spaced.casefold()).split()


def hashes(texts, size):
    found = shingles(pa.array(texts, pa.string()), size)
    return np.split(found.hashes, found.bounds[1:-1]), found.words


@settings(max_examples=200)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), min_size=1, max_size=5), st.integers(1, 4))
def test_shingles_are_equal_just_when_their_folded_words_are(texts, size):
    pairs = set()
    for text, own, count in zip(texts, *hashes(texts, size), strict=True):
        words = slow_words(text)
        assert count == len(words)
        grams = [tuple(words[at : at + size]) for at in range(max(len(words) - size + 1, 1))]
        pairs |= set(zip(grams if words else [text], own.tolist(), strict=True))
    assert len(pairs) == len({gram for gram, _ in pairs}) == len({value for _, value in pairs})


@given(st.lists(st.none() | st.text(), max_size=6), st.sampled_from([pa.string(), pa.large_string()]))
def test_a_signature_is_datasketchs_and_depends_on_its_own_text_alone(texts, kind):
    for text, stored in zip(texts, sign(pa.array(["before", *texts], kind)[1:]).to_pylist(), strict=True):
        if text is None:
            assert stored is None
            continue
        reference = MinHash(128, hashfunc=lambda value: int(value) & 0xFFFFFFFF, scheme="affine32")
        reference.update_batch(hashes([text], 5)[0][0])
        assert LeanMinHash(seed=1, hashvalues=stored, scheme="affine32") == LeanMinHash(reference)


def test_stored_signatures_never_change():
    (stored,) = sign(pa.array(["Stored signatures, of Ünïcode too: 日本語 ﬁne as they are."])).to_pylist()
    assert stored[:3] == [659752890, 1272964571, 560312109]
