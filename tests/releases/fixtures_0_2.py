"""Runs the scenario of release 0.2, and notes what that release read from the results."""

import shutil
from dataclasses import asdict
from itertools import islice

import lance
import pyarrow as pa
import pyarrow.parquet as pq

import quintain as qt
from tests.releases import scenario_0_2 as scenario
from tests.releases.scenario_0_1 import conversations, text
from tests.releases.scenario_0_2 import HERE, HOME, PURGED, TABLE

# Each step is killed once it has written so many files with such a name.
KILLS = {
    "ingest": (2, r"_quintain/ingest/"),
    "backfill": (1, r"_quintain/checkpoints/"),
    "groups": (1, r"/groups/.*\.json"),
    "ask": (1, r"_quintain/calls/.*\.json"),
    "expand": (3, r"_quintain/expand/.*\.json"),
    "purge": (1, r"_quintain/deletes/"),
    "export": (2, r"_quintain/\d+\.json"),
    "flagged-export": (2, r"_quintain/\d+\.json"),
    "run": (1, r"checkpoints/\d+\.pt"),
    "early-run": (1, r"checkpoints/\d+\.pt"),
}


def write_inputs():
    (HOME / "udfs.py").write_text(scenario.USERS_FILE)
    (HOME / "blocked.txt").write_text("site5.org\n")
    (HOME / "takedown.txt").write_text("https://site2.org/2\n")
    scenario.save("eval.jsonl", [{"text": text(3)}])
    scenario.save("chats.jsonl", conversations(0, 8) + conversations(0, 1))
    for start in range(0, 40, 20):
        scenario.save(f"{start}.jsonl", scenario.documents(start, start + 20))
    ratings = [float("nan") if n % 4 == 0 else n % 10 / 10 for n in range(40)]
    pq.write_table(pa.table({"id": [f"d{n}" for n in range(40)], "rating": ratings}), HOME / "ratings.parquet")
    (HOME / "pages").mkdir()
    for n in range(3):
        (HOME / f"pages/{n}.html").write_text(f"<html><body><article><p>{text(n)}</p></article></body></html>")
    (HOME / "large").mkdir()
    for part in range(3):  # each is a task of its own, and tiny on disk
        texts = [f"{part}-{n} " + "long " * 200_000 for n in range(17)]
        pq.write_table(pa.table({"text": texts}), HOME / f"large/{part}.parquet", compression="zstd")


def write_models():
    import fasttext
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(map(text, range(20)), vocab_size=320, special_tokens=["<|endoftext|>"])
    tokenizer.save(scenario.TOKENIZER)
    (HOME / "labelled.txt").write_text("__label__boat red boat\n__label__kite green kite\n" * 50)
    model = fasttext.train_supervised(str(HOME / "labelled.txt"), dim=8, epoch=20, thread=12, verbose=0)
    model.save_model(str(HOME / "fasttext.bin"))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "boat"]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}, model_max_length=16).save_pretrained(
        HOME / "bert"
    )
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = transformers.BertConfig(vocab_size=7, num_labels=1, max_position_embeddings=16, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(HOME / "bert")


def make_tables():
    scenario.ingest_all(HOME)
    qt.fit_classifier(TABLE, scenario.MODEL, label="n")
    for name, step in (scenario.column_steps(TABLE) | scenario.model_steps(TABLE) | scenario.other_steps(HOME)).items():
        print(name, flush=True)
        step()
    for name in ("purged", "killed-backfill", "killed-groups", "killed-ask", "killed-expand", "killed-purge"):
        for start in range(0, 40, 20):
            qt.ingest(HOME / f"{name}.lance", HOME / f"{start}.jsonl", **HERE)
    qt.tokenize(PURGED, scenario.TOKENIZER, **HERE)
    scenario.expand(PURGED, HOME / "purged-lines.lance")
    qt.delete(PURGED, where="n = 11", **HERE)
    scenario.purge(PURGED)


def make_fixtures():
    write_inputs()
    write_models()
    make_tables()
    tables = [path for path in sorted(HOME.glob("*.lance")) if not path.name.startswith("killed")]
    expected = {
        "rows": {path.name: lance.dataset(path).to_table().to_pylist() for path in tables},
        "status": {path.name: qt.status(path) for path in tables},
        "fingerprints": scenario.fingerprints(HOME),
        "streams": {},
    }
    qt.ingest(scenario.RATED, HOME / "ratings.parquet", **HERE)
    scenario.rank_ratings()
    for name, open_stream in scenario.STREAMS.items():
        stream = open_stream()
        batches = iter(stream)
        list(islice(batches, 2))
        state = stream.state_dict()
        expected["streams"][name] = [state, [batch["labels"].tolist() for batch in batches]]
    expected["exports"] = {name: scenario.export(name).rows for name in scenario.EXPORTS}
    expected["losses"] = {name: scenario.train(name).loss for name in scenario.RUNS}
    expected["comparisons"] = list(map(asdict, scenario.ablate().comparisons))
    expected["trainer"] = scenario.run_trainer(resume=None)[2:]
    shutil.rmtree(HOME / "trainer/checkpoint-4")
    return expected
