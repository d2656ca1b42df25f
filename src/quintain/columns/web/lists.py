"""Reads blocklists into one index, and looks URLs up in it."""

import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.columns.buffers import text_buffers
from quintain.errors import QuintainError, cause
from quintain.files.inputs.listing import InputFile, find_files
from quintain.files.inputs.pieces import open_bytes
from quintain.progress import counted, say
from quintain.table import urls

# Most lines are already in the spelling that `urls.split` gives.
_PLAIN = r"^[a-z0-9_-]+(\.[a-z0-9_-]+)*$"
# A hosts file puts an address before each name, and other lists mark a domain's subdomains in these ways.
_DECORATION = re.compile(r"^(?:0\.0\.0\.0|127\.0\.0\.1|::1?)\s+|^\|\||^\*?\.|\^$|\s+#.*")
_HOST = re.compile(r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]")
# UT1 keeps these beside its lists of domains and URLs.
_NO_LIST = re.compile(r"(.*/)?(global_usage|usage|.*expressions?|README.*|LICENSE.*|cc-by-sa.*)")
# A URL entry matches if the URL goes on with anything but a letter or a digit.
_BOUNDARY = re.compile(r"(?<![^\W_])|(?![^\W_])")
_LONGEST_ENTRY = 2048


def _hashes(texts: pa.Array) -> np.ndarray:
    from quintain.columns.hashes.strings import hash_each

    return hash_each(*text_buffers(texts))


def files_at(place: str, table: str) -> list[InputFile]:
    """Finds the lists that a file, a folder or a glob names."""
    return [
        file for file in find_files([place], "text", table) if file.uri == place or not _NO_LIST.fullmatch(file.uri)
    ]


@dataclass(frozen=True)
class Blocklist:
    # The sorted hashes of the entries in their plain spelling, and for each, the entry as its list has it.
    hashes: np.ndarray
    entries: pa.Array
    # The hosts that have entries with a path.
    hosts: frozenset[str]

    @classmethod
    def read(cls, files: Sequence[InputFile]) -> "Blocklist":
        nothing = pa.array([], pa.large_string())
        parts = [(nothing, nothing), *(part for file in files for part in _entries(file))]
        keys, entries = (pa.concat_arrays(list(arrays)) for arrays in zip(*parts, strict=True))
        hashes, firsts = np.unique(_hashes(keys), return_index=True)
        with_path = keys.filter(pc.match_substring_regex(keys, "[/?]"))
        return cls(hashes, entries.take(firsts), frozenset(urls.split(key)[0] for key in with_path.to_pylist()))

    @classmethod
    def union(cls, lists: Sequence["Blocklist"]) -> "Blocklist":
        """Joins the lists. An entry that several have is spelt as in the first."""
        if len(lists) == 1:
            return lists[0]
        hashes, firsts = np.unique(np.concatenate([part.hashes for part in lists]), return_index=True)
        entries = pa.concat_arrays([part.entries for part in lists]).take(firsts)
        return cls(hashes, entries, frozenset(host for part in lists for host in part.hosts))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(
            self.hashes.astype("<u8").tobytes() + _hashes(self.entries).astype("<u8").tobytes()
        ).hexdigest()

    def __call__(self, addresses: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Returns whether each URL is blocked, and the most specific entry that matches it."""
        if not len(self.hashes):
            return pa.repeat(False, len(addresses)), pa.nulls(len(addresses), pa.string())
        candidates = pa.array(map(self._candidates, addresses.to_pylist()), pa.list_(pa.large_string()))
        hashes, entries = _hashes(candidates.flatten()), np.full(len(addresses), -1)
        places = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        found = np.flatnonzero(self.hashes[places] == hashes)
        rows, firsts = np.unique(candidates.value_parent_indices().to_numpy()[found], return_index=True)
        entries[rows] = places[found[firsts]]
        return pa.array(entries >= 0), self.entries.take(pa.array(entries, mask=entries < 0))

    def _candidates(self, url: str | None) -> list[str]:
        host, rest = urls.split(url or "")
        hosts = urls.with_parents(host) if host else []
        if self.hosts.isdisjoint(hosts):
            return hosts
        cuts = [each.start() for each in _BOUNDARY.finditer(rest) if 0 < each.start() <= _LONGEST_ENTRY]
        return [each + rest[:cut] for each in hosts if each in self.hosts for cut in reversed(cuts)] + hosts


def _entries(file: InputFile) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yields a list's entries in their plain spelling, and as they are written."""
    unread = []
    with io.TextIOWrapper(open_bytes(file), "utf-8-sig", "replace") as text:
        while lines := _next_lines(text, file):
            lines = pc.utf8_trim_whitespace(pa.array(lines, pa.large_string()))
            is_plain = pc.and_not(pc.match_substring_regex(lines, _PLAIN), pc.starts_with(lines, "www"))
            yield (plain := lines.filter(is_plain)), plain
            keys, entries = [], []
            for line in lines.filter(pc.invert(is_plain)).to_pylist():
                if line and not line.startswith(("#", "!")):
                    host, rest = urls.split(entry := _DECORATION.sub("", line))
                    if _HOST.fullmatch(host):
                        keys.append(host + rest.removesuffix("/"))
                        entries.append(entry)
                    else:
                        unread.append(line)
            yield pa.array(keys, pa.large_string()), pa.array(entries, pa.large_string())
    if unread:
        say(f"Note: {file.uri} has {counted(len(unread), 'line')} with no domain or URL, such as {unread[0][:80]!r}.")


def _next_lines(text: io.TextIOWrapper, file: InputFile) -> list[str]:
    try:
        lines = text.readlines(4_000_000)
    except (OSError, EOFError) as error:
        raise QuintainError(f"Cannot read {file.uri}: {cause(error)}. Fetch it again.") from None
    if lines and "\0" in lines[0]:
        raise QuintainError(f"{file.uri} is not UTF-8 text. If it is an archive, unpack it and name its folder.")
    return lines
