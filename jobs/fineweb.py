"""FineWeb's recipe, from WARC files to tokens. Each step runs on the rows that are left, and a rerun carries on.

ray job submit --working-dir jobs -- python fineweb.py s3://bucket/corpus.lance s3://bucket/warc
"""

import argparse

import quintain as qt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table")
parser.add_argument("sources", nargs="+", help="WARC files or extracted text: files, folders and globs")
parser.add_argument("--base-uri", help="if the sources are lists such as warc.paths.gz, where their paths begin")
parser.add_argument("--blocklist", action="append", help="a file or folder of domains and URLs to leave out")
parser.add_argument("--extractor", default="trafilatura")
parser.add_argument("--crawl-column", help="names each row's crawl; by default `dump`, and without that all are one")
parser.add_argument("--tokenizer", default="gpt2")
parser.add_argument("--out", help="a folder to export the kept rows to, with the cleaned text")
parser.add_argument("--workers", type=int, help="the most tasks to run at once")


def main() -> None:
    given = parser.parse_args()
    table, workers, kept = given.table, given.workers, []

    def keep(step: str, *conditions: str) -> str | None:
        """Prints a line of the funnel, and returns the filter so far."""
        kept.extend(conditions)
        count = qt.sql(table, f"SELECT count(*) FROM corpus WHERE {' AND '.join(kept) or 'true'}")[0][0].as_py()
        print(f"{step:<18}{count:>15,} documents", flush=True)
        return " AND ".join(kept) or None

    qt.ingest(table, given.sources, base_uri=given.base_uri, workers=workers)
    theirs = {column["name"] for column in qt.status(table)["columns"] if not column["made_by"]}
    own = "found_" if theirs & {"language", "language_score"} else ""
    crawl = [given.crawl_column] if given.crawl_column else sorted(theirs & {"dump"})
    where = keep("ingested")
    if given.blocklist:
        qt.blocklist(table, given.blocklist, workers=workers)
        where = keep("not blocked", "NOT is_blocked")
    if "html" in theirs:
        qt.extract(table, extractor=given.extractor, where=where, workers=workers)
    keep("with text", "text IS NOT NULL")
    kept.pop()  # testing that reads all the text, and a row without any has no language anyway
    qt.language(table, prefix=own, where=where, workers=workers)
    qt.quality(table, where=keep("English", f"{own}language = 'en'", f"{own}language_score > 0.65"), workers=workers)
    keep("Gopher repetition", "gopher_repetition = 'ok'")
    qt.dedup(table, where=keep("Gopher quality", "gopher_quality = 'ok'"), near=True, by=crawl, workers=workers)
    keep("deduplicated", "NOT is_dup")
    where = keep("C4", "c4 = 'ok'")
    qt.clean(table, c4=True, where=where, workers=workers)
    qt.quality(table, text_column="clean_text", prefix="clean_", where=where, workers=workers)
    where = keep("FineWeb rules", "clean_fineweb = 'ok'")
    qt.tokenize(table, given.tokenizer, where=where, workers=workers)  # which reads the cleaned text
    qt.derive(table, "keep", where, workers=workers)
    tokens = qt.sql(table, "SELECT sum(n_tokens) FROM corpus WHERE keep")[0][0].as_py()
    print(f"{tokens:,} tokens are left by: keep")
    if given.out:
        qt.export(table, given.out, where="keep", columns=["id", "clean_text AS text"], workers=workers)


try:
    main()
except qt.QuintainError as error:
    parser.exit(2, f"Error: {error}\n")
