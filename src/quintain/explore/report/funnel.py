"""The table's curation rules, and how many documents and tokens each leaves."""

from dataclasses import dataclass

from quintain.table import filters, roles
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot


@dataclass(frozen=True)
class Rule:
    column: str
    # The SQL condition for the rows that pass.
    filter: str
    # For a flag on duplicates, the column that names each one's survivor.
    survivors: str | None


@dataclass(frozen=True)
class Remaining:
    after: str
    documents: int
    # None for a table without tokens.
    tokens: int | None


def _complete(table: Snapshot, role: str) -> list[str]:
    """Lists the columns with this role that are neither incomplete nor stale, those without a prefix first."""
    gaps = Freshness(table).gaps
    columns = [name for name, provenance in table.provenance.items() if provenance.role == role and not gaps(name)]
    return sorted(columns, key=lambda name: len(table.provenance[name].outputs[0]))


def token_counts(table: Snapshot) -> str | None:
    """Finds the column of token counts. Tokens from another tool have no role, so theirs is known by its name."""
    imported = "n_tokens" in table.schema.names and "n_tokens" not in table.provenance
    fallback = "n_tokens" if imported and "int" in str(table.field("n_tokens").type) else None
    return next(iter(_complete(table, "token_count")), fallback)


def rules(table: Snapshot) -> list[Rule]:
    """Lists the flags on duplicates, then the verdicts, then the other flags."""
    flags = [
        Rule(column, f"NOT {filters.name(column)}", roles.sibling(table, column, "duplicate_of"))
        for column in _complete(table, "flag")
    ]
    verdicts = [Rule(column, f"{filters.name(column)} = 'ok'", None) for column in _complete(table, "verdict")]
    return sorted([*verdicts, *flags], key=lambda rule: rule.survivors is None)


def remaining(table: Snapshot, after: str, where: str | None, tokens: str | None) -> Remaining:
    with filters.translate_errors(table, where):
        if tokens is None:
            return Remaining(after, table.dataset.count_rows(where), None)
        batches = table.dataset.to_batches([tokens], where, batch_size=65_536)
        sums = [(len(batch), batch[0].sum().as_py() or 0) for batch in batches]
    return Remaining(after, sum(each[0] for each in sums), sum(each[1] for each in sums))


def funnel(table: Snapshot, tokens: str | None, rules: list[Rule]) -> list[Remaining]:
    """Counts all rows, and then what is left after each rule and those before it. A row that is null passes."""
    stages, passing = [remaining(table, "all rows", None, tokens)], []
    for rule in rules:
        passing.append(f"({rule.filter}) IS NOT FALSE")
        stages.append(remaining(table, rule.filter, filters.all_of(passing), tokens))
    return stages
