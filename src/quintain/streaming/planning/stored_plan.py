"""Makes the plan of order 2 once, keeps it beside the table, and reads it a section at a time.

A section is a run of neighbouring documents with about 131,000 tokens. The plan has each document's position and
length, and for a bin packer its block within the section. It does not depend on the epoch or the batch size.
Saved states depend on every detail here.
"""

import hashlib
import io
import itertools
import os
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from quintain.engine.executors.executor import Executor
from quintain.engine.stages import checkpoints
from quintain.engine.stages.checkpoints import Checkpoint
from quintain.engine.stages.stage import Output, Stage
from quintain.errors import QuintainError, require_format
from quintain.packers.bins import head_lengths, pack
from quintain.progress import say
from quintain.streaming.planning.documents import Documents, find_documents
from quintain.streaming.planning.limits import Counts, Limits
from quintain.streaming.planning.order import group_starts, running_sum
from quintain.streaming.token_column import TokenColumn
from quintain.table.corpus import Corpus
from quintain.table.layout import PLANS
from quintain.table.provenance import digest
from quintain.table.repeats import Repeat, Repeats
from quintain.table.retries import with_retries
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store

FORMAT = 1
_ROWS_PER_TASK = 2_000_000
_SECTION_TOKENS, _FEWEST_BLOCKS = 131_072, 64
# A short document counts as this long, which bounds the documents in a section.
_LEAST_LENGTH, _LEAST_LENGTH_IN_BINS = 128, 32
# A section's record: the number of its file, its range of bytes there, and what it holds.
_SECTION = np.dtype(
    [("file", "<i4"), ("start", "<i8"), ("size", "<i4"), ("documents", "<i4"), ("tokens", "<i8"), ("blocks", "<i4")]
)
_HEADER = "plan.json"


@dataclass(frozen=True)
class PlanInputs:
    column: TokenColumn
    limits: Limits
    packing: str
    repeat: Repeat
    seed: int
    # The positions of rows to leave out.
    excluded: np.ndarray | None

    def folder(self, table: Snapshot) -> str:
        # The files tell this version from one of the same number in a table that was made anew.
        fragments, column = table.dataset.get_fragments(), self.column
        files = [file.path for each in fragments[:1] + fragments[-1:] for file in each.data_files()]
        key = digest(
            [FORMAT, table.dataset.count_rows(), files, column.where, column.name, self.packing, asdict(self.limits)],
            None if self.repeat is None else [self._repeat_as_read(table), self.seed],
            None if self.excluded is None else hashlib.sha256(self.excluded.astype("<i8").tobytes()).hexdigest(),
        )
        return f"{PLANS}/{table.version}-{key}"

    def _repeat_as_read(self, table: Snapshot) -> str:
        repeats = Repeats.checked(table, self.repeat, self.column.where, self.seed, nan_passes=self.column.nan_passes)
        assert repeats is not None
        return repeats.expression.guarded or repeats.expression.text


@dataclass(frozen=True)
class StoredPlan:
    # The table's URI, or a folder of this machine's cache.
    root: str
    folder: str
    files: list[str]
    sections: np.ndarray
    counts: Counts
    # The hash of all sections.
    digest: str

    @classmethod
    def open(cls, inputs: PlanInputs) -> "StoredPlan":
        """Loads the plan, after making it if there is none."""
        folder = inputs.folder(table := inputs.column.open_table())
        cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "quintain")
        cache = os.path.join(cache, digest(table.uri))
        for root in [table.uri, *[cache] * os.path.isdir(cache)]:
            if plan := with_retries(root, lambda: cls._load(root, folder)):  # noqa: B023
                return plan
        repeats = Repeats.checked(
            table, inputs.repeat, inputs.column.where, inputs.seed, nan_passes=inputs.column.nan_passes
        )
        if (root := table.uri if _is_writable(table.store, folder) else cache) == cache:
            say(f"Note: {table.name} cannot be written to, so this machine keeps its own plan of it in {cache}.")
        return _PlanStage(table.uri, table.version, folder, root, inputs, repeats).make(table)

    @classmethod
    def _load(cls, root: str, folder: str) -> "StoredPlan | None":
        if (header := (store := Store(root)).read_json(f"{folder}/{_HEADER}")) is None:
            return None
        require_format(header, FORMAT, f"{root}/{folder}/{_HEADER}")
        sections = np.frombuffer(store.session.read_range(header["sections"], 0, header["size"]), _SECTION)
        return cls(root, folder, header["files"], sections, Counts(**header["counts"]), header["digest"])

    def read(self, store: Store, section: int) -> tuple[np.ndarray, ...]:
        """Returns the positions, lengths, images and openers of a section's documents. `store` is at `root`."""
        file, start, size, count, _, _ = self.sections[section].tolist()
        data = with_retries(self.root, lambda: store.session.read_range(self.files[file], start, size))
        steps, *others = np.frombuffer(pa.decompress(data, 32 * count, "zstd"), "<i8").reshape(4, count)
        return np.cumsum(steps), *others

    def left_out(self, corpus: Corpus) -> dict[str, int]:
        """Keeps what `Corpus.left_out` gives with the plan, since that scans the table."""
        store, path = Store(self.root), f"{self.folder}/left-out-{digest(corpus.asked, corpus.flags)}.json"
        if (record := with_retries(self.root, lambda: store.read_json(path))) is None:
            record = {"format": FORMAT, "rows": corpus.left_out()}
            if _is_writable(store, self.folder):
                with_retries(self.root, lambda: store.write_json(path, record))
        require_format(record, FORMAT, f"{self.root}/{path}")
        return dict(record["rows"])


def _is_writable(store: Store, folder: str) -> bool:
    try:
        store.write(f"{folder}/begun", b"")
    except (QuintainError, OSError, ValueError):
        return False
    return True


@dataclass
class _PlanStage(Stage[list[int]]):
    """A task plans a group of fragments, which it names by their ids."""

    root: str
    inputs: PlanInputs
    repeats: Repeats | None

    @cached_property
    def store(self) -> Store:
        return Store(self.root)

    def name(self, fragments: list[int]) -> str:
        return str(fragments[0])

    def __call__(self, fragments: list[int], after_loss: bool) -> Checkpoint:
        done = with_retries(self.root, lambda: checkpoints.load(self.store, self.path(fragments)))
        return done or super().__call__(fragments, after_loss)

    def make(self, table: Snapshot) -> StoredPlan:
        self.table, groups = table, table.fragment_groups(_ROWS_PER_TASK)
        # Ranks that start together begin at different tasks, and pass over what the others have done.
        first = secrets.randbelow(max(len(groups), 1))
        done = self.run_all(groups[first:] + groups[:first], Executor(0), "planning the stream", announce=False)
        parts = [each.result for each in done[len(done) - first :] + done[: len(done) - first]]
        sections = [np.frombuffer(bytes.fromhex(each["sections"]), _SECTION) for each in parts]
        records = np.concatenate([np.empty(0, _SECTION), *sections])
        records["file"] = np.repeat(np.arange(len(parts)), list(map(len, sections)))
        counts = sum((Counts(**each["counts"]) for each in parts), Counts())
        files, hashes = [each["file"] for each in parts], digest([each["digest"] for each in parts])
        if counts.documents:
            path = f"{self.folder}/sections-{secrets.token_hex(8)}"
            header = {"format": FORMAT, "files": files, "sections": path, "size": records.nbytes, "digest": hashes}
            header["counts"] = asdict(counts)
            with_retries(self.root, lambda: self.store.write(path, records.tobytes()))
            with_retries(self.root, lambda: self.store.write_json(f"{self.folder}/{_HEADER}", header))
        return StoredPlan(self.root, self.folder, files, records, counts, hashes)

    def compute(self, fragments: list[int], after_loss: bool) -> Output:
        found, path = find_documents(self.table, self.inputs.column, fragments), f"{self.folder}/{secrets.token_hex(8)}"
        if self.inputs.excluded is not None:
            found = found.take(~np.isin(found.positions, self.inputs.excluded))
        copies = np.ones(len(found.lengths), np.int64)
        if self.repeats:
            copies = self.repeats.counts(self.table, found.positions, fragments)
        counts, records = Counts(matched=len(copies), repeated=int((copies > 1).sum())), []
        state, file, codec = hashlib.sha256(), io.BytesIO(), pa.Codec("zstd", 1)
        # The second copies have sections of their own, and so on, which the shuffle then puts far apart.
        for number in range(copies.max(initial=0)):
            kept, more = self.inputs.limits.apply(found.take(copies > number))
            counts += more
            for values, tokens, blocks in self._sections(kept):
                state.update(values.data)
                records.append((0, file.tell(), file.write(codec.compress(values)), values.shape[1], tokens, blocks))
        self.store.write(path, file.getvalue())
        result: dict[str, Any] = {"file": path, "sections": np.array(records, _SECTION).tobytes().hex()}
        return {path: file.tell()}, {**result, "counts": asdict(counts), "digest": state.hexdigest()}

    def _sections(self, documents: Documents) -> Iterator[tuple[np.ndarray, int, int]]:
        """Yields what each section stores, with its tokens and, for a bin packer, its blocks."""
        limits, packing = self.inputs.limits, self.inputs.packing
        if not len(lengths := limits.lengths(documents)):
            return
        least, size = _LEAST_LENGTH, _SECTION_TOKENS
        if packing != "concat":
            least, size = _LEAST_LENGTH_IN_BINS, max(size, _FEWEST_BLOCKS * limits.seq_len)
        for start, stop in itertools.pairwise(group_starts(running_sum(np.maximum(lengths, least))[:-1], size)):
            own, sizes = documents.take(slice(start, stop)), lengths[start:stop]
            values, blocks = np.zeros((4, len(sizes)), "<i8"), 0
            values[:3] = np.diff(own.positions, prepend=0), own.lengths, values[2] if own.images is None else own.images
            if packing != "concat":
                heads = head_lengths(sizes, limits.seq_len)
                values[3] = pack(packing, sizes - heads, limits.seq_len, own.images, limits.max_images)
                blocks = len(np.unique(values[3])) + int(heads.sum()) // limits.seq_len
            yield values, int(sizes.sum(dtype=np.int64)), blocks
