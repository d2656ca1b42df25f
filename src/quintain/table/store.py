"""Files under a path or an object-store URI, reached through Lance so that both are one code path."""

import json
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from lance.file import LanceFileSession

Location = str | os.PathLike[str]
T = TypeVar("T")
R = TypeVar("R")


def absolute(location: Location) -> str:
    """A URI that means the same in every process, whatever its working folder."""
    text = os.fspath(location)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map` for small requests, whose cost on object storage is the wait."""
    with ThreadPoolExecutor(32) as threads:
        return list(threads.map(function, items))


def _is_missing(error: OSError) -> bool:
    return "not found" in str(error).lower()


class Store:
    """The files under one root. A write is atomic: readers see the whole file or none."""

    def __init__(self, root: str) -> None:
        self.session = LanceFileSession(root)

    def write(self, path: str, data: bytes) -> None:
        with tempfile.NamedTemporaryFile() as scratch:
            scratch.write(data)
            scratch.flush()
            self.session.upload_file(scratch.name, path)

    def write_json(self, path: str, record: Any) -> None:
        self.write(path, json.dumps(record).encode())

    def read(self, path: str) -> bytes | None:
        """The file's bytes, or None if there is no such file."""
        with tempfile.TemporaryDirectory() as folder:
            try:
                self.session.download_file(path, scratch := Path(folder, "file"))
            except OSError as error:
                if _is_missing(error):
                    return None
                raise
            return scratch.read_bytes()

    def read_json(self, path: str) -> Any:
        data = self.read(path)
        return None if data is None else json.loads(data)

    def size(self, path: str) -> int | None:
        try:
            return self.session.size(path)
        except OSError as error:
            if _is_missing(error):
                return None
            raise

    def list(self, folder: str | None = None) -> list[str]:
        return sorted(self.session.list(folder))

    def delete(self, path: str) -> None:
        try:
            self.session.delete_file(path)
        except OSError as error:
            if not _is_missing(error):
                raise
