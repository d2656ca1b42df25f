"""What the tests of training share."""

import json

import lance
import numpy as np
import pyarrow as pa

SMALL = {"vocab_size": 20, "eos_id": 0, "seq_len": 16, "validation": 0.1}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", value)]


def counting_table(path):
    """Documents that count upwards, which a model can learn in moments."""
    starts = np.random.default_rng(0).integers(1, 10, 400).tolist()
    columns = {"id": range(400), "input_ids": [list(range(start, 20)) for start in starts]}
    lance.write_dataset(pa.table(columns), path)
    return path


def metrics(run):
    file = run / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def curve(run):
    return {line["step"]: line["loss"] for line in metrics(run)}
