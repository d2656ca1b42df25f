"""A child table's record of its parent, which tells whether the child is up to date.

The schema's metadata names the record, so it changes in the same commit as the rows.
"""

import posixpath
import re
import secrets
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Self

from lance.fragment import FragmentMetadata

from quintain.errors import QuintainError, require_format
from quintain.table.layout import PARENTS
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot, deletions
from quintain.table.store import Store
from quintain.table.watched import contents_of

FORMAT = 2
METADATA_KEY = "quintain:parent"


@dataclass(frozen=True)
class Parent:
    uri: str
    udf: str
    # A hash for each thing that decides a parent row's children, apart from the row itself.
    ingredients: dict[str, str]
    # The parent's columns that are read, those in the filter too, and the child's that are written.
    reads: list[str]
    writes: list[str]
    where: str | None
    # The command that updates the child.
    remedy: str
    # By `key`, the file that lists the id and a hash of each row of a parent fragment whose children the child has.
    fragments: dict[str, str]
    # Whether the user asked for flagged rows too. If not, `where` has a condition for each flag that the parent had.
    keep_flagged: bool = False
    # The column that was read as the corpus's text. None if no text was read, or the user named its column.
    text: str | None = None
    # A hash of the contents at each of the UDF's `Path` parameters.
    watched: dict[str, str] = field(default_factory=dict)
    # Where the child was written, by which a parent that has moved together with it is found.
    child_uri: str | None = None

    @classmethod
    def of(cls, child: Snapshot) -> Self | None:
        if not (path := child.dataset.schema_metadata.get(METADATA_KEY)):
            return None
        if (record := child.store.read_json(path)) is None:
            raise QuintainError(f"{child.name} lacks {path}. If the table is a copy, copy its _quintain folder too.")
        require_format(record, FORMAT, path)
        if record.pop("format") == 1 and "text" in record["reads"]:  # which read `text` unless told otherwise
            record["text"] = "text"
        return cls(**record)

    def save(self, store: Store) -> str:
        store.write_json(path := f"{PARENTS}/{secrets.token_hex(16)}.json", {"format": FORMAT, **asdict(self)})
        return path

    def key(self, table: Snapshot, fragment: FragmentMetadata) -> str:
        """Names all that the children of one of the parent's fragments follow from."""
        identities = [table.identity(fragment, column) for column in self.reads]
        return digest(self.ingredients, self.where, fragment.physical_rows, deletions(fragment), identities)

    def shares_fragments(self, table: Snapshot) -> bool:
        """Whether some children were made from files that this table has. It is then the parent, wherever it lies."""
        keys = {key.removeprefix("deleting ") for key in self.fragments}
        return not keys.isdisjoint(self.key(table, fragment) for fragment in table.fragments)

    def was_made_at(self, uri: str) -> bool:
        """Whether the last `expand` wrote the child to this place, which its command names."""
        return re.search(rf"""[ ='"]{re.escape(uri)}([ '"]|$)""", self.remedy) is not None

    def open(self, child: Snapshot) -> Snapshot | None:
        """Opens the parent where it was, or where it is if it has moved with the child. Returns None if it is gone."""
        with suppress(QuintainError):
            return Snapshot(self.uri)
        if self.child_uri and ("://" in self.uri) == ("://" in self.child_uri):
            scheme, separator, path = child.uri.rpartition("://")
            way = posixpath.relpath(f"/{self.uri}", f"/{self.child_uri}")
            with suppress(QuintainError):
                moved = Snapshot(scheme + separator + posixpath.normpath(f"{path}/{way}"))
                return moved if self.shares_fragments(moved) else None
        return None

    def remedy_for(self, parent: Snapshot, child: Snapshot) -> str:
        """Returns the command that updates the child, with the places that the two tables have now."""
        if parent.uri == self.uri or not self.child_uri:
            return self.remedy
        places = {self.uri: parent.uri, self.child_uri: child.uri}
        either = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
        return re.sub(either, lambda found: places[found[0]], self.remedy)

    def has_changed_files(self, child: Snapshot) -> bool:
        found = {place: contents_of(child, place) for place in self.watched}
        return any(contents and contents.digest != self.watched[place] for place, contents in found.items())

    def matches(self, table: Snapshot) -> bool:
        """Whether the child was made from just the rows that this version of the parent has."""
        return {self.key(table, each) for each in table.fragments} == self.fragments.keys()
