"""FineWeb-Edu's recipe: a language model scores a sample, a classifier learns from that, and the best rows are kept.

ray job submit --working-dir jobs -- python edu.py s3://bucket/corpus.lance --model M --base-url URL
"""

import argparse

import quintain as qt

PROMPT = """Here is a web page.

<page>
{text}
</page>

How much could a student learn from it? Answer with a score from 0 (nothing) to 5 (as much as from a textbook)."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table")
parser.add_argument("--model", required=True)
parser.add_argument("--base-url", required=True, help="an OpenAI-compatible server; a key comes from OPENAI_API_KEY")
parser.add_argument("--share", type=float, default=0.01, help="of the documents to label, chosen by a hash of their id")
parser.add_argument("--top", type=float, default=0.1, help="the share of each source to keep")
parser.add_argument(
    "--source-column", help="names each row's source; by default `source`, and without that all are one"
)
parser.add_argument("--out", help="a folder to export the kept rows to")
parser.add_argument("--workers", type=int, help="the most tasks to run at once")


def main() -> None:
    given = parser.parse_args()
    table, columns = given.table, {column["name"] for column in qt.status(given.table)["columns"]}
    # These two are there after fineweb.py.
    kept, text = "keep" if "keep" in columns else None, "clean_text" if "clean_text" in columns else "text"
    source = given.source_column or ("source" if "source" in columns else None)
    sample = f"md5(concat('annotate', id)) < '{min(round(given.share * 2**48), 2**48 - 1):012x}'"
    sample, rest = f"keep AND {sample}" if kept else sample, {"workers": given.workers}

    server = {"model": given.model, "base_url": given.base_url, "prompt": PROMPT.replace("text}", f"{text}}}")}
    qt.ask(table, "edu_label", choices=range(6), max_chars=4000, where=sample, **server, **rest)
    model = f"{table.rstrip('/').removesuffix('.lance')}-edu.safetensors"
    fitted = qt.fit_classifier(table, model, label="edu_label", text_column=text)
    print(f"Spearman {fitted.figures['spearman']:.3f} on {fitted.held_out:,} held-out documents", flush=True)
    qt.classify(table, model, name="edu", text_column=text, where=kept, **rest)
    window = (f'PARTITION BY "{source}" ' if source else "") + "ORDER BY edu DESC NULLS LAST"
    qt.derive(table, "edu_rank", f"percent_rank() OVER ({window})", where=kept, **rest)
    qt.derive(table, "keep_edu", "keep AND " * bool(kept) + f"edu_rank < {given.top}", **rest)
    print(
        f"{qt.sql(table, 'SELECT count(*) FROM corpus WHERE keep_edu')[0][0].as_py():,} documents are left by: keep_edu"
    )
    if given.out:
        qt.export(table, given.out, where="keep_edu", columns=["id", f"{text} AS text", "edu"], **rest)


try:
    main()
except qt.QuintainError as error:
    parser.exit(2, f"Error: {error}\n")
