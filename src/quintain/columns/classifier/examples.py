"""Reads the labelled rows that a classifier learns from, and chooses those to hold out."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from quintain.columns.classifier import features
from quintain.columns.classifier.linear import Kind
from quintain.columns.hashes.signatures import SIGNATURE_SIZE, as_matrix, sign
from quintain.errors import QuintainError
from quintain.progress import counted, say
from quintain.table import filters
from quintain.table.arrow_types import TEXT, is_number
from quintain.table.expressions import Expression, id_hashes
from quintain.table.freshness import Freshness, IncompleteColumnError
from quintain.table.rows import take_rows
from quintain.table.snapshot import Snapshot

_FEWEST_ROWS, _MOST_CLASSES, _ROWS_AT_ONCE = 20, 100, 1024
# Two texts stay on one side from this Jaccard similarity on. Bands this short find nearly all such pairs.
_SIMILARITY, _BAND = 0.5, 2
# A text is compared with this many others that share a band with it.
_NEIGHBOURS = 4


@dataclass(frozen=True)
class Examples:
    kind: Kind
    classes: list[str]
    # Numbers; or else 0 and 1, or places in `classes`.
    labels: np.ndarray
    addresses: np.ndarray
    # How often each bucket occurs in each text.
    counts: sparse.csr_array
    # Near-duplicates have the same number here.
    groups: np.ndarray


def read_examples(table: Snapshot, label: str, text: str, where: str | None, max_rows: int, seed: int) -> Examples:
    where = _labelled_rows(table, label, where)
    Freshness(table).require_complete([text], where)
    addresses, values = _labels(table, label, where, max_rows, seed)
    kept, counts, signatures = [], [], []
    for start in range(0, len(addresses), _ROWS_AT_ONCE):
        texts = take_rows(table, addresses[start : start + _ROWS_AT_ONCE], [text])[0].combine_chunks()
        kept.append(start + np.flatnonzero(texts.is_valid()))
        if len(texts := texts.drop_null()):
            counts.append(sparse.csr_array(features.count(texts), shape=(len(texts), features.BUCKETS)))
            signatures.append(as_matrix(pa.chunked_array([sign(texts)])))
    if len(rows := np.concatenate([np.empty(0, int), *kept])) < _FEWEST_ROWS:
        raise QuintainError(
            f"Only {counted(len(rows), 'row')} of {table.name} would have both a label and a text, and fitting takes "
            f"at least {_FEWEST_ROWS}. Add labels with `quintain attach` or `quintain ask`."
        )
    encoded = _encode(values.take(rows), label)
    return Examples(*encoded, addresses[rows], sparse.vstack(counts, "csr"), _groups(np.concatenate(signatures)))


def _labelled_rows(table: Snapshot, label: str, where: str | None) -> str | None:
    """Narrows the filter to the rows for which the label's columns were computed, as by `ask --where`."""
    made = Freshness(table).lineage(filters.mentioned(label, table.schema.names), lambda each: not each.is_filter)
    return filters.all_of([where, *dict.fromkeys(filters.any_of(table.provenance[name].where) for name in made)])


def _labels(table: Snapshot, label: str, where: str | None, most: int, seed: int) -> tuple[np.ndarray, pa.Array]:
    """Returns the addresses and labels of the rows that have one, or of a sample of them."""
    addresses, values = [np.empty(0, np.uint64)], []
    try:
        for some, labels in Expression.checked(table, label, where).evaluate(table, where):
            known = (pc.is_finite(labels) if pa.types.is_floating(labels.type) else labels.is_valid()).fill_null(False)
            addresses.append(some[np.asarray(known)])
            values += labels.filter(known).chunks
    except IncompleteColumnError:
        raise
    except QuintainError as error:
        raise QuintainError(f'Cannot use the label "{label}". {error}') from None
    chosen = np.argsort(found := np.concatenate(addresses))
    if len(found) > most:
        table.field("id", "A sample is chosen by it.")
        every, shares = map(np.concatenate, zip(*id_hashes(table, f"classifier {seed} ", where), strict=True))
        chosen = chosen[np.sort(np.argsort(shares[np.intersect1d(every, found, return_indices=True)[1]])[:most])]
        say(f"Note: learning from {most:,} of the {len(found):,} labelled rows. To use more, raise --max-rows.")
    return found[chosen], pa.chunked_array(values or [[]]).take(chosen).combine_chunks()


def _encode(values: pa.Array, label: str) -> tuple[Kind, list[str], np.ndarray]:
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    is_numeric = is_number(values.type) or pa.types.is_decimal(values.type)
    if not (is_numeric or values.type in (pa.bool_(), *TEXT)):
        raise QuintainError(f'The label "{label}" gives {values.type}. It must give a number, a boolean or a text.')
    if len(distinct := values.unique().sort()) == 1:
        raise QuintainError(f'The label "{label}" is {distinct[0]} for every row, so there is nothing to learn.')
    if values.type not in TEXT:
        return "number" if is_numeric else "boolean", [], np.asarray(values.cast(pa.float64(), safe=False))
    if len(distinct) > _MOST_CLASSES:
        raise QuintainError(
            f'The label "{label}" has {len(distinct):,} classes, and the limit is {_MOST_CLASSES}. Group them with '
            "CASE, or if they are numbers, use CAST(... AS double)."
        )
    return "class", distinct.to_pylist(), np.asarray(pc.index_in(values, distinct))


def _groups(signatures: np.ndarray) -> np.ndarray:
    """Links the texts whose MinHash signatures are alike, and numbers the linked groups."""
    links = []
    for band in np.ascontiguousarray(signatures).view(f"u{4 * _BAND}").T:
        order = np.argsort(band, kind="stable")
        for distance in range(1, _NEIGHBOURS + 1):
            pairs = np.stack([order[:-distance], order[distance:]])
            pairs = pairs[:, band[pairs[0]] == band[pairs[1]]]
            links.append(pairs[:, np.equal(*signatures[pairs]).sum(axis=1) >= _SIMILARITY * SIGNATURE_SIZE])
    first, second = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), shape=(len(signatures),) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def hold_out(examples: Examples, share: float, seed: int) -> np.ndarray:
    """Returns which rows to hold out: entire groups, with about this share of each class or range of values."""
    _, firsts, sizes = np.unique(examples.groups, return_index=True, return_counts=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(firsts)), examples.labels[firsts]))
    chosen = np.empty(len(firsts), bool)
    chosen[order] = np.diff(np.floor(np.arange(len(firsts) + 1) * share)) > 0
    # A group with more rows than are to be held out would decide the figures alone.
    chosen &= sizes <= share * len(examples.labels)
    if examples.kind != "number":  # each class must be there to learn from
        unseen = ~np.isin(examples.labels, examples.labels[~chosen[examples.groups]])
        chosen[examples.groups[unseen]] = False
    return chosen[examples.groups]
