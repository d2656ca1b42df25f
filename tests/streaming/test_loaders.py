"""A stream inside other people's loaders and launchers."""

import json
import subprocess
import sys
from itertools import islice

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import quintain as qt
from tests.streaming.tables import EOS, steps_of

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("spawn", False)])
def test_loader_workers_give_the_same_steps_and_a_loaded_state_serves_one_pass(tokens, context, persistent):
    stream = qt.Stream(tokens, seq_len=16, eos_id=EOS, steps=60, packing="pad_longest")
    expected = steps_of(stream)
    stream.load_state_dict(stream.state_dict(step=5))
    options = {"multiprocessing_context": context, "persistent_workers": persistent, "timeout": 60}
    loader = DataLoader(stream, batch_size=None, num_workers=1 if context == "spawn" else 2, **options)
    assert steps_of(loader) == expected[5:]
    assert steps_of(DataLoader(stream, batch_size=None, num_workers=3) if context == "spawn" else loader) == expected
    assert steps_of(stream) == expected


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("steps", [None, 23])
def test_a_stateful_loader_resumes_after_any_step(tokens, workers, steps):
    def loader():
        stream = qt.Stream(tokens, seq_len=41, eos_id=EOS, steps=steps, packing="best_fit")
        return StatefulDataLoader(stream, batch_size=None, num_workers=workers)

    first = loader()
    whole, states = map(list, zip(*((steps_of([batch])[0], first.state_dict()) for batch in first), strict=True))
    assert whole == steps_of(first.dataset)
    for done in (1, 3, len(whole) - 2, len(whole) - 1, len(whole)):
        seen, second, third = whole[:done], loader(), loader()
        second.load_state_dict(states[done - 1])
        seen += steps_of(islice(second, 1))
        if len(seen) > done:
            third.load_state_dict(second.state_dict())
            seen += steps_of(third)
        assert seen == whole
    assert steps_of(second) == whole


SCRIPT = """
import json, os, sys
import quintain as qt

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
stream = qt.Stream(sys.argv[1], seq_len=16, eos_id=0, packing="greedy", rank=rank, world_size=world_size)
with open(f"{rank}.json", "w") as out:
    json.dump([batch["input_ids"].tolist() for batch in stream], out)
"""


@pytest.mark.slow
def test_a_plain_torchrun_script_shares_out_the_steps(tokens, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    # The ranks meet through a file, since torch's usual store listens on every interface.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=meet", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting, "script.py", tokens]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=120)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    expected = [batch["input_ids"].tolist() for batch in qt.Stream(tokens, seq_len=16, eos_id=EOS, packing="greedy")]
    assert [a + b for a, b in zip(*ranks, strict=True)] == expected
