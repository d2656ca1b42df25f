"""FineWeb's steps after text extraction, each on the rows that the ones before it left. Submitted again, it carries on.

ray job submit --working-dir jobs -- python fineweb.py s3://bucket/corpus.lance s3://bucket/extracted
"""

import argparse

import quintain as qt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table")
parser.add_argument("sources", nargs="+", help="files, folders and globs: s3:// or hf://datasets/...")
parser.add_argument("--crawl-column", help="names each row's crawl; by default `dump`, and without that all are one")
parser.add_argument("--tokenizer", default="gpt2")
parser.add_argument("--workers", type=int, help="the most tasks to run at once")


def main() -> None:
    given = parser.parse_args()
    table, workers, kept = given.table, given.workers, []

    def keep(step: str, condition: str) -> str:
        """Prints a line of the funnel, and returns the filter so far."""
        kept.append(condition)
        count = qt.sql(table, f"SELECT count(*) FROM corpus WHERE {' AND '.join(kept)}")[0][0].as_py()
        print(f"{step:<18}{count:>15,} documents", flush=True)
        return " AND ".join(kept[1:])

    qt.ingest(table, given.sources, workers=workers)
    theirs = {column["name"] for column in qt.status(table)["columns"] if not column["made_by"]}
    own = "found_" if theirs & {"language", "language_score"} else ""
    crawl = [given.crawl_column] if given.crawl_column else sorted(theirs & {"dump"})
    keep("ingested", "true")
    qt.language(table, prefix=own, workers=workers)
    qt.quality(table, where=keep("English", f"{own}language = 'en' AND {own}language_score > 0.65"), workers=workers)
    keep("Gopher repetition", "gopher_repetition = 'ok'")
    keep("Gopher quality", "gopher_quality = 'ok'")
    qt.clean(table, where=(where := keep("C4", "c4 = 'ok'")), workers=workers)
    cleaned = {"text_column": "clean_text", "workers": workers}
    qt.quality(table, where=where, prefix="clean_", **cleaned)
    qt.dedup(table, where=keep("FineWeb rules", "clean_fineweb = 'ok'"), near=True, by=crawl, **cleaned)
    qt.tokenize(table, given.tokenizer, where=(where := keep("deduplicated", "NOT is_dup")), **cleaned)
    tokens = qt.sql(table, f"SELECT sum(n_tokens) FROM corpus WHERE {where}")[0][0].as_py()
    print(f"{tokens:,} tokens are left by: {where}")


try:
    main()
except qt.QuintainError as error:
    parser.exit(2, f"Error: {error}\n")
