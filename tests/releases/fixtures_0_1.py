"""Runs the scenario of release 0.1, and notes what that release read from the results."""

from itertools import islice

import lance

import quintain as qt
from tests.releases import scenario_0_1 as scenario
from tests.releases.scenario_0_1 import CHATS, HERE, HOME, TABLE
from tests.support import cli

# Each step is killed once it has written so many files with such a name.
KILLS = {
    "ingest": (2, r"_quintain/ingest/"),
    "backfill": (2, r"_quintain/checkpoints/"),
    "dedup": (1, r"/candidates/"),
    "export": (2, r"_quintain/\d+\.json"),
    "train": (1, r"checkpoints/\d+\.pt"),
}


def make_tables():
    scenario.write_inputs()
    for start in range(0, 50, 10):
        source = scenario.save(f"{start}.jsonl", scenario.documents(start, start + 10))
        for table in (TABLE, HOME / "killed-backfill.lance", HOME / "killed-dedup.lance"):
            qt.ingest(table, source, **HERE)
    qt.ingest(CHATS, scenario.save("chats.jsonl", scenario.conversations(0, 8)), **HERE)
    lance.dataset(TABLE).delete("n = 5")
    for name, step in scenario.COLUMNS.items():
        if name == "failing":  # compaction would leave a fragment with failed rows alone
            cli("compact", TABLE, "--workers=0")
        step()
    cli("reclaim", TABLE, "--older-than=0")


def make_fixtures():
    make_tables()
    expected = {"streams": {}, "status": qt.status(TABLE), "rows": lance.dataset(TABLE).to_table().to_pylist()}
    for name, stream in scenario.streams().items():
        batches = iter(stream)
        list(islice(batches, 2))
        state = stream.state_dict()
        expected["streams"][name] = [state, [batch["labels"].tolist() for batch in islice(batches, 3)]]
        batches.close()
    scenario.export("export")
    expected["loss"] = scenario.train("run").loss
    return expected
