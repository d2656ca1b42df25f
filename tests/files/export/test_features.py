"""`datasets` and line readers see an export as they saw its sources."""

import gzip
import json

import datasets
import pyarrow as pa
import pytest
from datasets import ClassLabel, Features, List, Value
from PIL import Image

import quintain as qt
from quintain.engine.maintenance.compaction import compact
from quintain.engine.maintenance.drop import drop
from tests.support import cli

KINDS = ClassLabel(names=["no", "yes", "ünsure"])
FEATURES = {
    "text": Value("string"),
    "Label": KINDS,
    "tags": List(KINDS),
    "image": datasets.Image(),
    "figures": List({"picture": datasets.Image(mode="L"), "kind": KINDS, "size": Value("float64")}),
    "raw": datasets.Image(decode=False),
}


def ingest_labelled(table, tmp_path, kinds=KINDS):
    red = Image.new("RGB", (4, 2), "red")
    figure = {"picture": red, "kind": 1, "size": 0.5}
    rows = [
        {"text": "a b", "Label": 2, "tags": [0, 1], "image": red, "figures": [figure, figure], "raw": red},
        {"text": "c d", "Label": -1, "tags": [], "image": None, "figures": [], "raw": None},
    ]
    datasets.Dataset.from_list(rows, Features(FEATURES | {"Label": kinds})).to_parquet(tmp_path / "in.parquet")
    qt.ingest(table, tmp_path / "in.parquet", workers=0)
    return table


def loaded(table, out, **options):
    qt.export(table, out, workers=0, **options)
    return datasets.load_dataset(str(out), split="train", cache_dir=f"{out}-cache")


@pytest.mark.parametrize("options", [{}, {"format": "jsonl"}, {"format": "jsonl", "card": True}, {"shuffle": True}])
def test_images_and_class_labels_come_back_as_such(options, tmp_path):
    qt.ingest(table := tmp_path / "t", ingest_labelled(tmp_path / "first", tmp_path), workers=0)
    qt.ingest(table, pa.table({"text": ["e f"]}))
    compact(table)
    dataset = loaded(table, tmp_path / "out", shard_size=1, **options).sort("text")
    assert {name: dataset.features[name] for name in FEATURES} == FEATURES
    assert list(dataset["Label"]) == [2, -1, None] and dataset[1]["image"] is None
    assert dataset[0]["image"].getpixel((0, 0)) == (255, 0, 0) and dataset[0]["figures"][1]["picture"].mode == "L"


def test_features_follow_a_new_name_and_not_a_dropped_column(tmp_path):
    table = ingest_labelled(tmp_path / "t", tmp_path)
    features = loaded(table, tmp_path / "renamed", columns=["Label AS answer", "image AS Label"]).features
    assert features == {"answer": KINDS, "Label": datasets.Image()}
    drop(table, ["Label", "tags", "figures"])
    qt.ingest(table, pa.table({"text": ["e f"], "Label": [70]}))
    assert loaded(table, tmp_path / "out").features["Label"] == Value("int64")


def test_undeclared_files_are_images_only_if_they_open_as_images(tmp_path):
    image = datasets.Image().encode_example(Image.new("RGB", (4, 2)))
    columns = {"image": [None, [image]], "other": [None, {"bytes": b"RIFF", "path": "a.wav"}]}
    kind = datasets.Image().pa_type
    qt.ingest(table := tmp_path / "t", pa.table(columns, pa.schema({"image": pa.list_(kind), "other": kind})))
    features = loaded(table, tmp_path / "out").features
    assert features["image"] == List(datasets.Image()) and set(features["other"]) == {"bytes", "path"}


def test_a_mixture_refuses_classes_that_are_numbered_differently(tmp_path):
    sources = []
    for name, kinds in {"a": KINDS, "b": ClassLabel(names=["yes", "no", "ünsure"])}.items():
        table = ingest_labelled(tmp_path / name, tmp_path, kinds)
        qt.tokenize(table, workers=0)
        sources.append(qt.Source(table))
    with pytest.raises(qt.QuintainError, match='number the classes of "Label" differently'):
        qt.export(sources, tmp_path / "out", tokens=10, workers=0)


def test_no_character_breaks_a_json_line(tmp_path):
    text = "a\u2028b\u2029c\x85d\x0b\x0c\x1c\r\n\\\u2028"
    qt.ingest(table := tmp_path / "t", pa.table({"text": [text], "nested": [{text: [text]}]}))
    (shard,) = qt.export(table, tmp_path / "out", format="jsonl", workers=0).files
    cli("sql", table, "SELECT text, nested FROM corpus", "-o", tmp_path / "rows.jsonl")
    with gzip.open(shard) as file:
        for data in (file.read(), (tmp_path / "rows.jsonl").read_bytes()):
            (line,) = data.decode().splitlines()
            assert json.loads(line)["text"] == text and json.loads(line)["nested"] == {text: [text]}
