import json

import lance
import numpy as np
import pyarrow as pa
import pytest
import torch

import quintain as qt
from quintain.training import loop
from quintain.training.generate import generate
from quintain.training.settings import split_filter
from tests.support import append, illustrated_table, quintain, read

SMALL = {"vocab_size": 20, "eos_id": 0, "seq_len": 16, "validation": 0.1}


@pytest.fixture
def counting(tmp_path):
    """Documents that count upwards, which a model can learn in moments."""
    starts = np.random.default_rng(0).integers(1, 10, 400).tolist()
    columns = {"id": range(400), "input_ids": [list(range(start, 20)) for start in starts], "is_dup": [False] * 400}
    lance.write_dataset(pa.table(columns), tmp_path / "t.lance")
    return tmp_path / "t.lance"


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_the_model_learns_and_every_step_is_recorded(counting, tmp_path, capsys):
    done = qt.train(counting, tmp_path / "run", steps=80, workers=0, **SMALL)
    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == list(range(1, 81))
    assert lines[0]["loss"] == pytest.approx(np.log(20), abs=0.2)
    assert done.val_loss < 0.6
    assert "Filter: NOT is_dup (" in capsys.readouterr().err


def test_a_run_can_pack_and_isolate_its_documents(counting, tmp_path):
    # Isolated, no document's unforeseeable first token is a target, so nothing is left to guess.
    done = qt.train(
        counting, tmp_path / "run", steps=80, workers=0, packing="best_fit", isolate_documents=True, **SMALL
    )
    assert done.val_loss < 0.1


def test_conversations_train_but_images_are_refused(tmp_path):
    table, options = illustrated_table(tmp_path / "t", 12), {"steps": 2, "workers": 0, "validation": 0}
    with pytest.raises(qt.QuintainError, match=r'cannot read images\. .* --where "NOT n_images > 0"'):
        qt.train(table, tmp_path / "run", **options)
    assert qt.train(table, tmp_path / "run", where="NOT n_images > 0", **options).steps == 2


def test_two_workers_under_ray_train_follow_the_curve_of_one(counting, tmp_path, ray_address):
    one = qt.train(counting, tmp_path / "one", steps=12, workers=0, **SMALL)
    two = qt.train(counting, tmp_path / "two", steps=12, workers=2, **SMALL)
    curves = [[line["loss"] for line in metrics(tmp_path / run)] for run in ("one", "two")]
    assert curves[1] == pytest.approx(curves[0], abs=1e-3)
    assert two.val_loss == pytest.approx(one.val_loss, abs=1e-3)


def test_a_workers_error_reaches_the_user_of_a_shared_cluster_as_one_message(counting, tmp_path, ray_address):
    flags = ["--vocab-size", 10, "--eos-id", 0, "--address", ray_address]
    err = quintain("train", counting, "--out", tmp_path / "run", *flags, status=2).stderr
    assert "Error: Token id 19 is beyond the vocabulary of 10. Raise --vocab-size." in err.splitlines()
    assert "Traceback" not in err


def test_an_interrupted_run_carries_on_with_its_own_version_and_settings(counting, tmp_path, monkeypatch):
    qt.train(counting, tmp_path / "whole", steps=12, workers=0, **SMALL)
    step, taken = loop.train_step, []

    def interrupted(*arguments):
        taken.append(None)
        if len(taken) == 8:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(loop, "train_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        qt.train(counting, tmp_path / "run", steps=12, checkpoint_every=5, workers=0, **SMALL)
    lance.dataset(counting).delete("id > 9")
    with pytest.raises(qt.QuintainError, match="its steps is 12, not 13"):
        qt.train(counting, tmp_path / "run", steps=13, workers=0)
    qt.train(counting, tmp_path / "run", workers=0)
    assert len(taken) == 8 + 7
    whole, resumed = ([(line["step"], line["loss"]) for line in metrics(tmp_path / run)] for run in ("whole", "run"))
    assert resumed == whole


def test_the_default_filter_uses_the_flags_that_exist_and_where_replaces_it(counting, tmp_path):
    lance.dataset(counting).add_columns({"is_contaminated": "id % 2 = 0"})
    for run, where, used in [
        ("a", None, "NOT is_dup AND NOT is_contaminated"),
        ("b", "id < 99", "id < 99"),
        ("c", "", None),
    ]:
        qt.train(counting, tmp_path / run, where=where, steps=1, workers=0, **SMALL)
        assert json.loads((tmp_path / run / "run.json").read_text())["where"] == used


def test_held_out_documents_are_apart_and_stay_put_when_rows_are_added(table):
    def side(held_out):
        return set(lance.dataset(table).to_table(["id"], split_filter("n >= 0", 0.25, held_out))["id"].to_pylist())

    before, ids = side(True), set(read(table, "id"))
    append(table, 40, 2000)
    assert side(True) & ids == before
    assert side(True) == set(read(table, "id")) - side(False)
    assert 400 < len(side(True)) < 600


def test_generate_continues_a_prompt_with_what_the_model_learnt(tmp_path):
    lance.write_dataset(pa.table({"id": range(99), "text": ["red green blue yellow"] * 99}), tmp_path / "t")
    qt.tokenize(tmp_path / "t", workers=0)
    qt.train(tmp_path / "t", tmp_path / "run", steps=70, seq_len=16, batch_size=2, workers=0)
    assert generate(tmp_path / "run", "red green", temperature=0) == "red green blue yellow"
    assert generate(tmp_path / "run", "", temperature=9, seed=1) != generate(
        tmp_path / "run", "", temperature=9, seed=2
    )


def test_a_loss_that_is_not_finite_stops_the_run(counting, tmp_path):
    with pytest.raises(qt.QuintainError, match="The loss is nan"):
        qt.train(counting, tmp_path / "run", steps=9, learning_rate=1e30, checkpoint_every=1, workers=0, **SMALL)
    assert torch.load(tmp_path / "run" / "checkpoint.pt")["step"] == len(metrics(tmp_path / "run"))
