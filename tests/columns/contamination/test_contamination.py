import gzip
import json
import random
import re

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quintain as qt
from tests.support import cli, read, states

QUESTION = "Which of the seven hills of Rome wasn't inside the walls that Servius Tullius built?"
OTHER = "How many moons does the planet Mars have, and after whom are they named in myth?"


@pytest.fixture
def corpus(tmp_path):
    words = QUESTION.split()
    texts = [
        f"Quiz. {QUESTION.upper()} Answer below.",
        " ".join(words[:11]),
        None,
        "\n".join(words).replace("'", ""),
        f"{' '.join(words[:12])} {OTHER}",
    ]
    lance.write_dataset(pa.table({"text": texts}), tmp_path / "t")
    return tmp_path / "t"


def jsonl(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_document_names_the_example_that_it_shares_most_with(corpus, tmp_path, capsys):
    quiz = jsonl(tmp_path / "quiz.jsonl", {"id": "q1", "q": QUESTION}, {"q": "Too short."}, {"turns": [{"q": OTHER}]})
    done = qt.decontaminate(corpus, quiz, workers=0)
    assert "3 examples; 1 too short" in capsys.readouterr().err
    assert read(corpus, "contaminated_by") == ["quiz.jsonl:q1", None, None, "quiz.jsonl:q1", "quiz.jsonl:2"]
    assert read(corpus, "is_contaminated") == [True, False, False, True, True]
    assert (done.flagged, done.filter, done.reasons[0].name) == (3, "NOT is_contaminated", "quiz.jsonl")
    assert qt.decontaminate(corpus, quiz, workers=0).version == done.version
    assert qt.decontaminate(corpus, quiz, ngram=8, eval_columns=["q"], workers=0).flagged == 4
    assert qt.decontaminate(corpus, jsonl(quiz, {"q": OTHER}), workers=0).flagged == 1


def test_any_format_that_ingest_reads_will_do(corpus, tmp_path):
    (folder := tmp_path / "evals").mkdir()
    (folder / "a.csv.gz").write_bytes(gzip.compress(f'\ufeffQuestion;Answer\r\n"{QUESTION}";none\r\n'.encode()))
    pq.write_table(pa.table({"text": [OTHER]}), folder / "b.parquet")
    out = cli("decontaminate", corpus, folder, "--workers", 0)
    assert re.search(r"a\.csv\.gz\W+2\W.*b\.parquet\W+1\W.*NOT is_contaminated\s*$", out, re.DOTALL)
    assert set(states(corpus).values()) == {"complete"}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ('{"q": "Too short."}\n', {}, "lower --ngram"),
        ('{"q": "a"}\n{"q": \n{"q": "b"}\n', {}, r"e\.jsonl.*line 2"),
        ('{"question": "a"}\n', {"eval_columns": "questoin"}, 'column "questoin".*question'),
        ('{"q": "a"}\n', {"ngram": 0}, "ngram"),
    ],
)
def test_mistakes_are_refused_before_any_work(corpus, tmp_path, content, options, message):
    (tmp_path / "e.jsonl").write_text(content)
    with pytest.raises(qt.QuintainError, match=message):
        qt.decontaminate(corpus, tmp_path / "e.jsonl", workers=0, **options)
    assert lance.dataset(corpus).version == 1


def test_planted_lambada_passages_are_all_found(data, tmp_path):
    source, choose = data / "evals/lambada_openai_test.jsonl.gz", random.Random(0)
    passages = [json.loads(line)["text"] for line in gzip.decompress(source.read_bytes()).splitlines()]
    hosts = pq.read_table(data / "web/fineweb-700.parquet")["text"].to_pylist()
    changes = [
        lambda text: re.sub(r"[^\w\s]", "", text).upper(),
        lambda text: re.sub(r"[^\w\s]", " ", text).replace(" ", " \n\t").title(),
        lambda text: text.replace("'", "\u2019").replace(",", " \u2014").replace(" ", "\u00a0").swapcase(),
    ]
    hosts = choose.choices(hosts, k=len(passages))
    planted = [f"{a[:500]} {choose.choice(changes)(b)} {a[500:999]}" for a, b in zip(hosts, passages, strict=True)]
    lance.write_dataset(pa.table({"text": planted}), tmp_path / "t")
    assert qt.decontaminate(tmp_path / "t", source, workers=0).flagged == len(planted) == 5153


@pytest.mark.slow
def test_no_untouched_document_of_the_corpus_is_flagged(data, tmp_path):
    lance.write_dataset(pq.read_table(data / "corpus", columns=["text"]), tmp_path / "t")
    assert qt.decontaminate(tmp_path / "t", data / "evals/lambada_openai_test.jsonl.gz", workers=0).flagged == 0
    lance.LanceDataset.drop(tmp_path / "t")
