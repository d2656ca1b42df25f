"""Chooses the held-out set that all arms share."""

from dataclasses import replace

import numpy as np

from quintain.errors import QuintainError
from quintain.streaming.token_column import find_token_column
from quintain.table import filters, queries, roles
from quintain.table.corpus import Corpus
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot

# By default the set has a twentieth of a run's tokens, within these limits.
_FEWEST_TOKENS, _MOST_TOKENS, _FEWEST_DOCUMENTS, _LARGEST_SHARE = 20_000, 4_000_000, 30, 0.1


def text_behind(table: Snapshot, column: str) -> str:
    """Names the text that a token column was made from."""
    if not (found := find_token_column(table, column)).details or found.is_chat:
        raise QuintainError(
            f'An ablation measures bits per byte of text, so column "{column}" of {table.name} must come from '
            "`quintain tokenize`, without --chat."
        )
    return roles.source_text(table, column)


def candidates(table: Snapshot, column: str, where: str | None, keep_flagged: bool) -> str:
    """Returns the filter for the rows that may be held out: those of the corpus under `where` that have tokens."""
    made = Freshness(table).lineage([column], lambda each: not each.is_filter)
    covered = dict.fromkeys(filters.any_of(table.provenance[name].where) for name in made)
    corpus = Corpus.of(table, where, keep_flagged=keep_flagged)
    corpus = replace(corpus, asked=filters.all_of([*covered, corpus.asked]))
    corpus.require_current([column])
    return corpus.where or "true"


def default_share(table: Snapshot, column: str, where: str, run_tokens: int) -> float:
    counts = find_token_column(table, column).n_tokens
    total = f"sum({filters.quote(counts)})" if counts else f"sum(array_length({filters.quote(column)}))"
    rows = table.dataset.count_rows()
    mean = (queries.run(table, f"SELECT {total} FROM corpus").read_all()[0][0].as_py() or 1) / max(rows, 1)
    documents = max(np.clip(run_tokens / 20, _FEWEST_TOKENS, _MOST_TOKENS) / mean, _FEWEST_DOCUMENTS)
    return float(f"{min(documents / max(table.dataset.count_rows(where), 1), _LARGEST_SHARE):.2g}")
