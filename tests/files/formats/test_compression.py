import bz2
import lzma

import pyarrow as pa
import pytest

import quintain as qt
from tests.files.writing import ingested, jsonl

FIRST, SECOND = jsonl([{"text": "one"}]), jsonl([{"text": "two"}])


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


@pytest.mark.parametrize("window_log", [28, 31])
def test_a_zstd_frame_may_have_the_longest_window(window_log, tmp_path):
    window, last_raw_block = bytes([(window_log - 10) << 3]), (len(SECOND) << 3 | 1).to_bytes(3, "little")
    skippable = b"\x50\x2a\x4d\x18\x02\0\0\0hi"
    data = skippable + zstd(FIRST) + b"\x28\xb5\x2f\xfd\0" + window + last_raw_block + SECOND
    assert [row["text"] for row in ingested(tmp_path, {"a.jsonl.zst": data})] == ["one", "two"]


@pytest.mark.parametrize(("ending", "compress"), [("zst", zstd), ("bz2", bz2.compress), ("xz", lzma.compress)])
def test_a_damaged_later_frame_is_not_taken_for_the_end_of_the_file(ending, compress, tmp_path):
    with pytest.raises(qt.QuintainError, match="cut off, damaged or not"):
        ingested(tmp_path, {f"a.jsonl.{ending}": compress(FIRST) + b"?" + compress(SECOND)[1:]})
