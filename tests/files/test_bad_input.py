import gzip
import json
import subprocess
import sys

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quintain as qt
from tests.files.writing import COMPRESSORS, encode, ingested, jsonl, stored

GOOD = [{"id": f"g{n}", "text": f"good {n * 7919}"} for n in range(300)]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
BEFORE, AFTER = jsonl(GOOD[:200]), jsonl(GOOD[200:])

BAD_LINES = {
    "cut.jsonl": (b'{"text": "cut\n', "not JSON"),
    "scalar.jsonl": (b'"just text"\n', "not an object"),
    "null.jsonl": (b"null\n", "not an object"),
    "mixed.jsonl": (b'{"text": 5}\n', '"text" is a number here and text before'),
    "bytes.jsonl": (b'{"text": "\xff"}\n', "not UTF-8"),
    "surrogate.jsonl": (b'{"text": "\\ud800"}\n', "half of a surrogate pair"),
    "low surrogate.jsonl": (b'{"text": "\\udc00"}\n', "half of a surrogate pair"),
    "twice.jsonl": (b'{"text": "a", "text": "b"}\n', 'field "text" twice'),
    "huge.jsonl": (b'{"n": 123456789012345678901234567890}\n', "beyond 64 bits"),
    "deep.jsonl": (b'{"a":' * 40 + b"1" + b"}" * 40 + b"\n", "more than 32 levels"),
    "split.jsonl": (b'{"text":\n', "not JSON"),
}


@pytest.mark.parametrize("name", BAD_LINES)
def test_a_broken_line_is_named_or_skipped(tmp_path, small_pieces, name):
    line, reason = BAD_LINES[name]
    with pytest.raises(qt.QuintainError, match=f"{name}, line 201: .*{reason}.*--on-error skip"):
        ingested(tmp_path, {name: BEFORE + line + AFTER})
    done = qt.ingest(tmp_path / "t.lance", tmp_path / "in", on_error="skip", workers=0)
    assert stored(tmp_path / "t.lance") == GOOD
    assert len(done.skipped) == 1
    assert "line 201" in (tmp_path / "t.lance/_quintain/skipped/1.txt").read_text()


def test_a_csv_row_with_other_cells_is_named_by_its_line_or_skipped(tmp_path):
    files = {"a.csv": 'id,text\n1,"two\nlines"\n2,one, too many\n3\n4,fine\n'}
    with pytest.raises(qt.QuintainError, match="line 4: it has 3 cells and the header has 2"):
        ingested(tmp_path, files)
    assert [row["id"] for row in ingested(tmp_path, files, on_error="skip")] == ["1", "4"]


BAD_FILES = {
    **{f"cut.jsonl{end}": (pack(jsonl(GOOD))[:-20], "cut off") for end, pack in COMPRESSORS.items() if end},
    **{f"cut.{format}": (encode(GOOD, format)[:-99], "cut off") for format in ("parquet", "arrow", "feather", "json")},
    **{f"pointer.{end}": (POINTER, "Git LFS pointer") for end in ("parquet", "jsonl.gz", "txt", "csv")},
    "cut.csv": ('id,text\n1,a\n2,"cut', "line 3: a quote opens here and never closes"),
    "comma.json": ('[{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 3: a comma or a ] is missing"),
    "plain.jsonl.gz": (jsonl(GOOD), "damaged or not gzip"),
    "packed.txt": (gzip.compress(b"text"), "Add .gz to its name"),
    "empty.parquet": (b"", "cut off"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_broken_file_leaves_the_table_as_it_was_or_is_skipped_whole(tmp_path, small_pieces, name):
    content, reason = BAD_FILES[name]
    ingested(tmp_path, {"a.jsonl": GOOD[:1]})
    with pytest.raises(qt.QuintainError, match=f"{name}.*{reason}"):
        ingested(tmp_path, {"b.jsonl": GOOD[1:2], name: content, "z.jsonl": GOOD[2:3]})
    assert lance.dataset(tmp_path / "t.lance").version == 1
    assert ingested(tmp_path, {}, on_error="skip") == GOOD[:3]


def test_finished_work_is_kept_for_the_rerun_after_mending(tmp_path, small_pieces, capsys):
    with pytest.raises(qt.QuintainError):
        ingested(tmp_path, {"a.jsonl": GOOD[:200], "b.jsonl": AFTER + b"{"})
    assert ingested(tmp_path, {"b.jsonl": AFTER}) == GOOD
    assert "Resuming: 4 of " in capsys.readouterr().err


def test_a_limit_is_met_from_the_files_after_a_skipped_one(tmp_path, small_pieces):
    files = {"a.jsonl.gz": gzip.compress(jsonl(GOOD[:20]))[:-9], "b.jsonl": GOOD}
    assert ingested(tmp_path, files, limit=150, on_error="skip") == GOOD[:150]


def test_sources_without_rows_make_no_table(tmp_path):
    with pytest.raises(qt.QuintainError, match="no rows"):
        ingested(tmp_path, {"a.jsonl": "\n", "b.csv": "id,text\n", "c.json": "[]"})


def bomb(path, head, filler, megabytes):
    path.write_bytes(gzip.compress(head) + gzip.compress(filler * (1_000_000 // len(filler))) * megabytes)


OVERSIZED = {
    "line.jsonl.gz": (
        lambda path: bomb(path, b'{"text": "a"}\n{"text": "', b"a", 8000),
        "line 2: it is over the limit",
    ),
    "item.json.gz": (lambda path: bomb(path, b'[{"text": "', b"a", 8000), "over the limit"),
    "cell.csv.gz": (lambda path: bomb(path, b'text\n"', b"a" * 999 + b"\n", 8000), "line 2: it is over the limit"),
    "file.txt.gz": (lambda path: bomb(path, b"", b"a", 8000), "over the limit"),
    "row.parquet": (lambda path: pq.write_table(pa.table({"text": ["a" * 130_000_000]}), path), "over the limit"),
    "deep.jsonl": (lambda path: path.write_text('{"a":' + "[" * 500_000 + "]" * 500_000 + "}"), "32 levels"),
    "tall.jsonl": (lambda path: path.write_text('{"a":1}\n' + '{"a":\n' * 200_000 + "1" + "}" * 200_000), "line 2"),
    "deep.json": (lambda path: path.write_text('[{"a":' + "[" * 500_000), "32 levels"),
    "wide.jsonl": (
        lambda path: path.write_text("".join(json.dumps({f"k{n}": 1}) + "\n" for n in range(200_000))),
        "2,000",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory as Linux reports it")
@pytest.mark.parametrize("name", OVERSIZED)
def test_oversized_input_is_refused_under_a_cap_on_memory_and_time(tmp_path, name):
    write, reason = OVERSIZED[name]
    write(tmp_path / name)
    code = """
import resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
from quintain.cli.main import main
try:
    main()
finally:
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    command = [sys.executable, "-c", code, "ingest", tmp_path / "t", tmp_path / name, "--workers=0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert reason in done.stderr
    assert int(done.stdout) < 1_000_000
