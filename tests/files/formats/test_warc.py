import bz2
import gzip
import io
import lzma
import zlib

import brotli
import lance
import pyarrow.fs
import pyarrow.parquet
import pytest
import warcio
from fastwarc import stream_io

import quintain as qt
from quintain.engine.maintenance.compaction import compact
from tests.support import cli, read
from tests.warcs import conversion, page, record, response, write

PAGE = b"<html>" + bytes(range(256)) * 4


@pytest.mark.parametrize(("name", "pages"), [("archive-org-2008", 94), ("commoncrawl-sample", 16), ("whirlwind", 1)])
def test_real_crawls_give_warcios_pages(name, pages, data, tmp_path):
    done = qt.ingest(table := tmp_path / "t", path := data / f"warc/{name}.warc.gz")
    with open(path, "rb") as file:
        theirs = {
            (h := r.rec_headers)["WARC-Record-ID"]: (h["WARC-Target-URI"], h["WARC-Date"], r.content_stream().read())
            for r in warcio.ArchiveIterator(file)
        }
    assert done.rows == pages and done.rows + sum(done.passed_over.values()) == len(theirs)
    assert all(
        theirs[row["id"]] == (row["url"], row["date"], row["html"])
        for row in lance.dataset(table).to_table().to_pylist()
    )
    assert done.passed_over.get("not HTTP", 0) == 38 * (pages == 94)


def test_a_wet_file_gives_text_and_is_never_one_document(data, tmp_path):
    with pytest.raises(qt.QuintainError, match="--format warc"):
        qt.ingest(tmp_path / "t", path := data / "warc/whirlwind.warc.wet.gz", format="text")
    assert qt.ingest(tmp_path / "t", path).rows == 1 and "Escopete" in read(tmp_path / "t", "text")[0]


def test_encodings_are_undone_and_the_rest_is_counted(tmp_path):
    def chunked(body):
        return b"5\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (body[:5], len(body) - 5, body[5:])

    pages = [
        (chunked(gzip.compress(PAGE)), "Transfer-Encoding: chunked", "Content-Encoding: GZIP"),
        (gzip.compress(PAGE), "Content-Encoding: x-gzip"),
        (brotli.compress(PAGE), "Content-Encoding: br"),
        (pyarrow.compress(PAGE, "zstd", asbytes=True), "Content-Encoding: zstd"),
        (zlib.compress(PAGE), "Content-Encoding: deflate"),
        (zlib.compress(PAGE, wbits=-15), "Content-Encoding: deflate"),
        (PAGE, "Transfer-Encoding: chunked", "Content-Encoding: gzip"),
        (PAGE, "Content-Encoding: UTF-8"),
    ]
    others = {
        "status 404": response(20, PAGE, status=404),
        "not HTML": response(21, PAGE, content_type="image/png"),
        "damaged content encoding": response(22, b"\x1f\x8b junk and more junk", "Content-Encoding: gzip"),
        "over 128 MB": response(23, gzip.compress(bytes(130_000_000), 1), "Content-Encoding: gzip"),
        "request records": record("request", 24, b"GET / HTTP/1.1\r\n\r\n"),
        "broken HTTP headers": record("response", 25, b"nonsense"),
    }
    records = [response(n, *each, content_type='Text/HTML; charset="KOI8-R"') for n, each in enumerate(pages)]
    done = qt.ingest(table := tmp_path / "t", write(tmp_path / "a.warc", [*others.values(), *records]))
    assert read(table, "html") == [PAGE] * len(pages) and set(read(table, "charset")) == {"koi8-r"}
    assert done.passed_over == dict.fromkeys(others, 1)


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz", "a.warc.xz"])
@pytest.mark.parametrize("lost", [20, 200, 330])
def test_a_file_cut_short_is_named_and_skip_keeps_its_whole_records(name, lost, tmp_path):
    path = write(tmp_path / name, [response(n, PAGE[: 6 + 256]) for n in range(3)])
    path.write_bytes(lzma.compress(path.read_bytes()[:-lost]) if name.endswith("xz") else path.read_bytes()[:-lost])
    with pytest.raises(qt.QuintainError, match=f"{name}: it is cut off or damaged after 2 complete"):
        qt.ingest(tmp_path / "t", path)
    done = qt.ingest(tmp_path / "t", path, on_error="skip")
    assert done.rows == 2 and name in done.skipped[0]


@pytest.mark.slow
def test_a_list_of_paths_is_read_under_its_base(s3, tmp_path):
    files, bucket = pyarrow.fs.FileSystem.from_uri(s3)
    for n in range(3):
        with files.open_output_stream(f"{bucket}/cc/crawl/{n}.warc.gz", compression=None) as file:
            file.write(gzip.compress(response(n, PAGE)) + gzip.compress(conversion(10 + n, "text")))
    (paths := tmp_path / "warc.paths.gz").write_bytes(gzip.compress(b"crawl/2.warc.gz\r\ncrawl/0.warc.gz\n"))
    with pytest.raises(qt.QuintainError, match="--base-uri"):
        qt.ingest(tmp_path / "t", paths)
    with pytest.raises(qt.QuintainError, match=r"lists crawl/2\.warc\.gz, and there is no such file"):
        qt.ingest(tmp_path / "t", paths, base_uri=s3)
    cli("ingest", tmp_path / "t", paths, "--base-uri", f"{s3}/cc/", "--workers=0")  # a running Ray lacks the endpoint
    assert read(tmp_path / "t", "id") == [f"<urn:test:{n}>" for n in (2, 12, 0, 10)]


def test_a_folder_of_pages_is_read_but_a_page_beside_data_is_not(tmp_path):
    (folder := tmp_path / "site").mkdir()
    (folder / "a.html").write_bytes(PAGE)
    (folder / "b.HTM.gz").write_bytes(gzip.compress(PAGE))
    qt.ingest(tmp_path / "t", folder, limit=1)
    qt.ingest(tmp_path / "t", folder)
    assert read(tmp_path / "t", "html") == [PAGE] * 2 and read(tmp_path / "t", "id") == ["a.html:0", "b.HTM.gz:0"]
    for name in "cde":
        (folder / f"{name}.txt").write_text(name)
    assert qt.ingest(tmp_path / "other", folder).rows == 3


def zstd_frames(records, **options):
    """A frame for each record, after the dictionary's if there is one."""
    writer = stream_io.ZstdWriter(file := io.BytesIO(), **options)
    for content in records:
        writer.write(content)
        writer.finish()
    writer.flush()
    return file.getvalue()


def with_dictionary(records, compressed=False):
    dictionary = stream_io.zstd_train_dictionary_from_samples(records, 2000)
    data = zstd_frames(records, dictionary=dictionary, compress_dictionary_frame=compressed)
    assert data.startswith(b"\x5d\x2a\x4d\x18")
    return data


PACKERS = {
    "frames.warc.zst": zstd_frames,
    "dictionary.warc.zst": with_dictionary,
    "compressed-dictionary.warc.zst": lambda records: with_dictionary(records, compressed=True),
    "frames.warc.bz2": lambda records: b"".join(map(bz2.compress, records)),
    "frames.warc.xz": lambda records: b"".join(lzma.compress(content, preset=0) + bytes(4) for content in records),
}


@pytest.mark.parametrize("name", PACKERS)
def test_each_compression_gives_all_pages_and_a_cut_keeps_those_before_it(name, tmp_path):
    bodies = [b"<p>%d</p>" % n + PAGE for n in range(60)]
    data = PACKERS[name]([response(n, body) for n, body in enumerate(bodies)])
    (path := tmp_path / name).write_bytes(data)
    qt.ingest(tmp_path / "whole", path, workers=0)
    assert read(tmp_path / "whole", "html") == bodies
    path.write_bytes(data[:-45] if name.endswith("xz") else data[:-10])
    with pytest.raises(qt.QuintainError, match="cut off or damaged after"):
        qt.ingest(tmp_path / "cut", path, workers=0)
    done = qt.ingest(tmp_path / "cut", path, on_error="skip", workers=0)
    assert read(tmp_path / "cut", "html")[:59] == bodies[:59] and len(done.skipped) == 1


def test_long_headers_are_read_and_endless_ones_are_damage(tmp_path):
    url = "https://example.com/" + "a" * 100_000
    records = [response(0, PAGE, url=url), response(1, PAGE, "Set-Cookie: " + "b" * 100_000)]
    assert qt.ingest(tmp_path / "t", write(tmp_path / "a.warc.gz", records), workers=0).rows == 2
    assert read(tmp_path / "t", "url")[0] == url
    path = write(tmp_path / "b.warc", [response(2, PAGE), response(3, PAGE, url=url * 200)])
    done = qt.ingest(tmp_path / "t", path, on_error="skip", workers=0)
    assert done.rows == 1 and "damaged after 1 complete" in done.skipped[0]


def test_readers_leave_out_truncated_pages_through_every_step(tmp_path):
    def exported(name, **options):
        qt.export(table, tmp_path / name, workers=0, **options)
        return pyarrow.parquet.read_table(tmp_path / name)["id"].to_pylist()

    table, cut, text = tmp_path / "t", {"WARC-Truncated": "length"}, "The same words stand on two pages of this crawl."
    qt.ingest(table, pyarrow.table({"id": ["old"], "text": ["A row from before the crawl."]}))
    records = [
        response(2, page("Half a page, which the crawler gave up on.").encode(), fields={"warc-truncated": "time"}),
        response(3, page("The first of several segments.").encode(), fields={"WARC-Segment-Number": "1"}),
        conversion(0, text, cut),
        conversion(1, text),
    ]
    qt.ingest(table, path := write(tmp_path / "a.warc", records), workers=0)
    assert read(table, "is_truncated") == [None, True, True, True, False]
    qt.extract(table, extractor="resiliparse", workers=0)
    assert exported("first") == ["old", "<urn:test:1>"] and len(exported("all", keep_flagged=True)) == 5
    assert exported("named", where="is_truncated") == [f"<urn:test:{n}>" for n in (2, 3, 0)]
    compact(table)
    qt.ingest(table, pyarrow.table({"id": ["new"], "text": ["A row from after the crawl."]}))
    qt.dedup(table, workers=0)
    qt.clean(table, repeated_lines=5, workers=0)
    assert sorted(exported("last")) == ["<urn:test:1>", "new", "old"]
    cli("report", table, "-o", tmp_path / "report.html")
    assert "is_truncated" in (tmp_path / "report.html").read_text()

    done = qt.ingest(tmp_path / "narrow", path, columns=["url"], workers=0)
    assert (done.rows, done.passed_over) == (1, {"truncated": 3})
    qt.ingest(table := tmp_path / "again", tmp_path / "first", workers=0)
    qt.ingest(table, write(tmp_path / "b.wet", [conversion(9, text, cut)]), workers=0)
    assert exported("joined") == ["old", "<urn:test:1>"]
