"""Files under a local path. Large ones take another way there than small ones, and must behave the same."""

import random

import pytest

from quintain.table.store import _LARGE_BYTES, Store

pytestmark = pytest.mark.parametrize("size", [_LARGE_BYTES - 1, _LARGE_BYTES])


def test_a_write_replaces_the_file_whole_and_a_reader_keeps_the_old_one(tmp_path, size):
    store, data = Store(str(tmp_path / "a b%20")), random.Random(0).randbytes(size)
    store.write("new/folder/file", data[::-1])
    with open(path := tmp_path / "a b%20/new/folder/file", "rb") as reader:
        store.write("new/folder/file", data)
        assert reader.read() == data[::-1]
    store.download("new/folder/file", tmp_path / "copy")
    assert store.read("new/folder/file") == (tmp_path / "copy").read_bytes() == data
    assert store.list() == ["new/folder/file"]
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_failed_write_names_its_path_and_leaves_nothing(tmp_path, size):
    (tmp_path / "taken").mkdir()
    with pytest.raises(OSError, match=f"Cannot write {tmp_path}/taken: .*directory"):
        Store(str(tmp_path)).write("taken", bytes(size))
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]
