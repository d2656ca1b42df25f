"""The table's curation rules, and how many documents and tokens each leaves."""

from dataclasses import dataclass

from quintain.columns.quality.quality import RULES
from quintain.table import filters
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot


@dataclass(frozen=True)
class Rule:
    column: str
    # The kind of step that made it: "dedup", "quality" or "decontaminate".
    step: str
    # The filter as a user writes it, and one that also lets through the rows that were never judged.
    filter: str
    lenient: str


@dataclass(frozen=True)
class Remaining:
    after: str
    documents: int
    # None for a table without tokens.
    tokens: int | None


def made_by(table: Snapshot, *udfs: str) -> list[str]:
    """The columns of these UDFs that are neither incomplete nor stale, the unprefixed ones first."""
    gaps = Freshness(table).gaps
    columns = [name for name, made in table.provenance.items() if made.built_in in udfs and name in made.outputs]
    return sorted((name for name in columns if not gaps(name)), key=lambda name: len(table.provenance[name].outputs[0]))


def token_counts(table: Snapshot) -> str | None:
    own = [name for name in made_by(table, "tokenize", "tokenize_chat") if name.endswith("n_tokens")]
    theirs = "n_tokens" in table.schema.names and "n_tokens" not in table.provenance
    return own[0] if own else "n_tokens" if theirs and "int" in str(table.field("n_tokens").type) else None


def rules(table: Snapshot) -> list[Rule]:
    found = []
    for step, leading in (("dedup", 1), ("quality", len(RULES)), ("decontaminate", 1)):
        for column in made_by(table, step):
            if column in table.provenance[column].outputs[:leading]:
                name = filters.name(column)
                strict = f"{name} = 'ok'" if step == "quality" else f"NOT {name}"
                found.append(Rule(column, step, strict, f"({strict}) IS NOT FALSE"))
    return found


def remaining(table: Snapshot, after: str, where: str | None, tokens: str | None) -> Remaining:
    with filters.translate_errors(table, where):
        if tokens is None:
            return Remaining(after, table.dataset.count_rows(where), None)
        batches = table.dataset.to_batches([tokens], where, batch_size=65_536)
        sums = [(len(batch), batch[0].sum().as_py() or 0) for batch in batches]
    return Remaining(after, sum(each[0] for each in sums), sum(each[1] for each in sums))


def funnel(table: Snapshot, tokens: str | None) -> list[Remaining]:
    """All rows, and then what is left after each rule and those before it."""
    applied = rules(table)
    return [
        remaining(
            table,
            applied[count - 1].filter if count else "all rows",
            filters.all_of(each.lenient for each in applied[:count]),
            tokens,
        )
        for count in range(len(applied) + 1)
    ]
