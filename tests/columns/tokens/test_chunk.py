from itertools import pairwise

import lance
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quintain as qt
from quintain.columns.tokens.chunk import Chunker
from quintain.columns.tokens.loading import find_tokenizer
from tests.support import cli, read

PIECES = ["word", " ", "  ", "\n", "\n\n", ". ", "Yes", '!" ', "\u6587\u5b57", "\u3002", "\U0001f9ea", "x" * 60, "\r\n"]


@pytest.fixture(scope="module", params=["gpt2", "openai-community/gpt2"])
def tokenizer(request):
    return find_tokenizer(request.param)


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES), max_size=80).map("".join), st.integers(8, 30), st.sampled_from([0, 0.2, 0.5]))
def test_chunks_keep_to_the_budget_and_lose_nothing(tokenizer, text, tokens, share):
    chunks = list(Chunker(tokenizer, tokens, int(tokens * share))(text))
    for chunk, start, end in chunks:
        assert chunk == text[start:end] == chunk.strip() and 0 < len(tokenizer.encode(chunk)) <= tokens
    covered = {place for _, start, end in chunks for place in range(start, end)}
    assert all(place in covered for place, character in enumerate(text) if not character.isspace())
    assert all(a[1] < b[1] and a[2] < b[2] and (share or a[2] <= b[1]) for a, b in pairwise(chunks))


def test_cuts_fall_at_paragraphs_and_sentences_and_the_overlap_is_whole_sentences(tokenizer):
    text = (
        "One is here. Two is here. Three is here.\n\nFour is here. Five is here. Six is here. Seven is e.g. here. End."
    )

    def cut(tokens, overlap):
        return [
            [word for word in chunk.split() if word.istitle()]
            for chunk, *_ in Chunker(tokenizer, tokens, overlap)(text)
        ]

    assert cut(19, 0) == [["One", "Two", "Three"], ["Four", "Five", "Six"], ["Seven", "End."]]
    assert cut(19, 6)[:2] == [["One", "Two", "Three"], ["Three", "Four", "Five", "Six"]]


def test_the_command_chunks_real_pages(data, tmp_path):
    qt.ingest(table := tmp_path / "t", data / "web/fineweb-700.parquet", limit=200)
    lance.write_dataset(pa.table({"id": ["null", "blank"], "text": [None, " \n"]}), table, mode="append")
    cli("chunk", table, "-o", child := tmp_path / "child", "--tokens=128", "--overlap=16", "--columns=url")
    qt.tokenize(child)
    counts, chunks = read(child, "n_tokens"), read(child, "text")
    assert max(counts) <= 128 and sum(counts) / len(counts) > 90 and len(set(read(child, "parent_id"))) == 200
    assert sum(each.rstrip("\"')\u201d")[-1:] in ".!?" for each in chunks) > 0.75 * len(chunks)
