"""Keeps columns current when their fragments are rewritten with the same values, whose new files prove nothing."""

from collections.abc import Iterator

from lance.fragment import FragmentMetadata

from quintain.table.freshness import MERGED, Freshness, proof, whole_table_key
from quintain.table.snapshot import Snapshot, identity, paths_by_field

# Fragments of the table, and those that take their place.
Rewrite = tuple[list[FragmentMetadata], list[FragmentMetadata]]


def proofs_for(freshness: Freshness, rewrites: list[Rewrite]) -> list[str]:
    return [*_proofs(freshness, rewrites), *_whole_table_proofs(freshness, rewrites)]


def in_order(table: Snapshot, rewrites: list[Rewrite]) -> list[Rewrite]:
    """Returns the rewrites together with the table's other fragments, each as a rewrite of itself."""
    rewritten = {each.id for old, _ in rewrites for each in old}
    others = [([each], [each]) for each in table.fragments if each.id not in rewritten]
    return sorted([*rewrites, *others], key=lambda rewrite: rewrite[0][0].id)


def _proofs(freshness: Freshness, rewrites: list[Rewrite]) -> Iterator[str]:
    table = freshness.table
    merged = list(filter(freshness.is_merged, table.schema.names))
    for first, fragment in ((old[0], each) for old, new in rewrites for each in new):
        paths = paths_by_field(fragment)
        identities = {column: identity(paths, ids) for column, ids in table.field_ids.items()}
        yield from (proof(identities[column], MERGED) for column in merged)
        for column, provenance in table.provenance.items():
            lost_input = any(table.identity(first, read) and not identities[read] for read in provenance.reads)
            if not (provenance.whole_table or lost_input) and freshness.follows_from_inputs(first, column):
                key = provenance.key(
                    fragment.physical_rows, [identities.get(read, "") for read in provenance.reads], ""
                )
                yield proof(identities[column], key)


def _whole_table_proofs(freshness: Freshness, rewrites: list[Rewrite]) -> Iterator[str]:
    """These hold only if the table has just the expected fragments, so another writer's rows still outdate them."""
    table = freshness.table
    expected = [each for _, new in in_order(table, rewrites) for each in new]
    for column, provenance in table.provenance.items():
        if provenance.whole_table and not freshness.gaps(column):
            key = whole_table_key(table, provenance, expected)
            yield from (proof(identity(paths_by_field(each), table.field_ids[column]), key) for each in expected)
