import re
import time
from collections import Counter
from pathlib import Path

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quintain as qt
from quintain.columns.web import extract
from quintain.engine.maintenance.compaction import compact
from quintain.engine.maintenance.drop import drop
from quintain.engine.maintenance.reclaim import reclaim
from tests.support import cli, read, states
from tests.warcs import conversion, page, response, write

EXTRACTORS = ["trafilatura", "resiliparse"]


def sentence(n):
    return f"This is the story of page {n}, which goes on for long enough to count as the main text of that page."


def pages(path, numbers, texts=()):
    return write(
        path,
        [*(response(n, page(sentence(n)).encode()) for n in numbers), *(conversion(n, f"given {n}") for n in texts)],
    )


def f1(texts, articles):
    def grams(text):
        words = re.findall(r"\w+", text or "")
        return Counter(zip(words, words[1:], words[2:], words[3:], strict=False))

    pairs = [(grams(text), grams(article)) for text, article in zip(texts, articles, strict=True)]
    precision, recall = (
        sum((a & b).total() / max((a, b)[side].total(), 1) for a, b in pairs) / len(pairs) for side in (0, 1)
    )
    return 2 * precision * recall / (precision + recall)


@pytest.mark.parametrize(("extractor", "expected"), [("trafilatura", 0.960), ("resiliparse", 0.916)])
def test_real_pages_score_as_the_library_does_by_itself(extractor, expected, data, tmp_path):
    qt.ingest(table := tmp_path / "t", data / "html/articles.parquet")
    qt.extract(table, extractor=extractor, workers=0)
    assert f1(read(table, "text"), read(table, "article")) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("extractor", EXTRACTORS)
def test_the_http_charset_decides_and_pages_without_text_have_a_reason(extractor, tmp_path):
    russian = "\u041f\u0440\u0438\u0432\u0435\u0442, " + sentence(1)
    records = [
        response(0, page(russian).encode("koi8-r"), content_type="text/html; charset=koi8-r"),
        response(
            1, page("\u201cCaf\xe9\u201d " + sentence(1)).encode("cp1252"), content_type="text/html; charset=iso-8859-1"
        ),
        response(2, page(russian).encode(), content_type="text/html; charset=nonsense"),
        response(3, b"<html><body></body></html>"),
        response(4, page("long " * 500).encode()),
    ]
    qt.ingest(table := tmp_path / "t", write(tmp_path / "a.warc", records))
    done = qt.extract(table, extractor=extractor, max_bytes=2000, workers=0)
    assert read(table, "text") == [russian, "\u201cCaf\xe9\u201d " + sentence(1), russian, None, None]
    assert (done.documents, done.without_text) == (3, {"no text": 1, "too large": 1})


def test_a_page_that_hangs_is_null_and_the_rest_go_on(tmp_path, monkeypatch):
    def hanging(html):
        while b"page 1," in html:
            try:  # noqa: SIM105
                time.sleep(1)
            except Exception:
                pass
        return "text"

    monkeypatch.setitem(extract._EXTRACTORS, "trafilatura", lambda: hanging)
    qt.ingest(table := tmp_path / "t", pages(tmp_path / "a.warc", range(3)))
    qt.extract(table, timeout=0.2, workers=0)
    assert read(table, "extract_error") == [None, "timed out", None] and read(table, "text") == ["text", None, "text"]


def test_given_and_extracted_texts_share_a_table_through_every_change(tmp_path, ray_address):
    table, expected = tmp_path / "t", ["given 0"]

    def check(computed, **options):
        qt.extract(table, **{"workers": 0, **options})
        assert read(table, "text") == expected
        assert qt.tokenize(table).rows == computed and set(states(table).values()) == {"complete"}

    qt.ingest(table, pages(tmp_path / "0.wet", [], [0]))
    qt.tokenize(table)
    qt.ingest(table, pages(tmp_path / "1.warc", [1, 2], [3]))
    expected += [sentence(1), sentence(2), "given 3"]
    check(3, workers=2)
    qt.ingest(table, pages(tmp_path / "2.wet", [], [4]))
    assert states(table)["text"] == "complete"
    qt.ingest(table, pages(tmp_path / "3.warc", [5]))
    with pytest.raises(qt.QuintainError, match=r'"text" is missing for 1 row.*quintain extract'):
        qt.tokenize(table)
    with pytest.raises(qt.QuintainError, match="still need"):
        drop(table, ["html"])
    expected += ["given 4", sentence(5)]
    check(2)
    compact(table)
    check(0)
    check(6, extractor="resiliparse")
    drop(table, ["html"])
    qt.ingest(table, pages(tmp_path / "4.warc", [6]))
    expected += [sentence(6)]
    check(1, extractor="resiliparse")


def test_dropping_the_html_frees_its_space_and_leaves_the_rest_usable(data, tmp_path):
    def stored():
        return sum(path.stat().st_size for path in Path(table, "data").iterdir())

    qt.ingest(table := tmp_path / "t", data / "warc")
    cli("extract", table, "--workers=0")
    qt.dedup(table)
    qt.tokenize(table)
    before, html = stored(), next(each["bytes"] for each in qt.status(table)["columns"] if each["name"] == "html")
    cli("drop", table, "html", "charset")
    reclaim(table, 0)
    assert stored() <= before - html and html > 500_000
    compact(table)
    assert set(states(table).values()) == {"complete"} and qt.tokenize(table).rows == 0
    assert qt.export(table, tmp_path / "out", where="NOT is_dup AND text IS NOT NULL").rows > 50


def test_a_text_that_was_given_beside_its_html_is_never_replaced(tmp_path):
    pq.write_table(pa.table({"html": [page(sentence(0))], "text": ["mine"]}), tmp_path / "a.parquet")
    qt.ingest(table := tmp_path / "t", tmp_path / "a.parquet")
    with pytest.raises(qt.QuintainError, match="--prefix"):
        qt.extract(table, workers=0)
    qt.extract(table, prefix="new_", workers=0)
    assert lance.dataset(table).to_table(["text", "new_text"]).to_pylist() == [
        {"text": "mine", "new_text": sentence(0)}
    ]
