"""A table's versions."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


@dataclass(frozen=True)
class Version:
    number: int
    time: datetime
    rows: int
    change: str
    tags: list[str]


def versions(table: Location) -> list[Version]:
    dataset = Snapshot(table).dataset
    listed: list[Any] = dataset.versions()
    tags = dataset.tags.list()

    def change(number: int) -> str:
        transaction = dataset.read_transaction(number)
        if transaction is None:
            return ""
        message = (transaction.transaction_properties or {}).get("__lance_commit_message")
        return message or type(transaction.operation).__name__.lower()

    changes = [change(each["version"]) for each in listed]
    return [
        Version(
            each["version"],
            each["timestamp"],
            int(each["metadata"]["total_rows"]),
            what,
            sorted(name for name, tag in tags.items() if tag["version"] == each["version"]),
        )
        for each, what in zip(listed, changes, strict=True)
    ]
