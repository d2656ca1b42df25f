"""The table's curation rules, and how many documents and tokens or bytes each leaves."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow.compute as pc

from quintain.table import filters, roles
from quintain.table.freshness import Freshness
from quintain.table.numeric_text import is_text
from quintain.table.provenance import Provenance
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
    # Their tokens or bytes; None if the report counts only documents.
    size: int | None


def complete(table: Snapshot, role: str) -> list[str]:
    """Lists the columns with this role that are neither incomplete nor stale, those without a prefix first."""
    gaps = Freshness(table).gaps
    columns = [name for name in roles.with_role(table, role) if not gaps(name)]
    return sorted(columns, key=lambda name: len(table.provenance[name].outputs[0]) if name in table.provenance else 0)


def token_counts(table: Snapshot) -> str | None:
    """Finds the column of token counts. Tokens from another tool have no role, so theirs is known by its name."""
    imported = "n_tokens" in table.schema.names and "n_tokens" not in table.provenance
    fallback = "n_tokens" if imported and "int" in str(table.field("n_tokens").type) else None
    return next(iter(complete(table, "token_count")), fallback)


def rules(table: Snapshot) -> list[Rule]:
    """Lists the flags on duplicates, then the verdicts, then the other flags."""
    flags = [
        Rule(column, f"NOT {filters.name(column)}", roles.sibling(table, column, "duplicate_of"))
        for column in complete(table, "flag")
    ]
    verdicts = [Rule(column, f"{filters.name(column)} = 'ok'", None) for column in complete(table, "verdict")]
    return sorted([*verdicts, *flags], key=lambda rule: rule.survivors is None)


def named_filter(table: Snapshot) -> Provenance | None:
    """Finds a filter that `derive` has made a column of. Its conditions are the steps that the table went through."""
    gaps = Freshness(table).gaps
    return next((each for name, each in table.provenance.items() if each.is_filter and not gaps(name)), None)


def size_column(table: Snapshot, tokens: str | None) -> str | None:
    """Chooses what to measure documents by: their tokens, or their text's bytes if only the kept rows have tokens."""
    is_partial = tokens in table.provenance and table.provenance[tokens or ""].where
    return "text" if (is_partial or named_filter(table)) and is_text(table, "text") else None if is_partial else tokens


def remaining(table: Snapshot, steps: dict[str, str], size: str | None) -> list[Remaining]:
    """Counts what each step's filter leaves, in one pass."""
    columns = {f"step{at}": f"({where}) IS TRUE" for at, where in enumerate(steps.values())}
    totals = np.zeros((len(steps), 2), np.int64)
    with filters.translate_errors(table, filters.all_of(steps.values())):
        columns |= {"size": filters.quote(size)} if size else {}
        for batch in table.dataset.to_batches(
            columns, batch_size=2048 if size == "text" else 65_536, with_row_address=True
        ):
            sizes = (pc.binary_length(batch["size"]) if size == "text" else batch["size"]) if size else None
            for at in range(len(steps)):
                kept = batch[f"step{at}"]
                totals[at] += kept.true_count, (0 if sizes is None else sizes.filter(kept).sum().as_py() or 0)
    return [
        Remaining(after, rows, total if size else None)
        for after, (rows, total) in zip(steps, totals.tolist(), strict=True)
    ]


def funnel(table: Snapshot, size: str | None, rules: list[Rule]) -> list[Remaining]:
    """Counts all rows, and then what is left after each rule and those before it."""
    if named := named_filter(table):
        conditions = {each: each for each in filters.conditions(filters.checked(table, named.details["expression"]))}
    else:  # a row that a rule has not judged passes it
        conditions = {rule.filter: f"({rule.filter}) IS NOT FALSE" for rule in rules}
    cumulative = accumulate(conditions.values(), lambda before, each: f"{before} AND ({each})", initial="true")
    return remaining(table, dict(zip(["all rows", *conditions], cumulative, strict=True)), size)
