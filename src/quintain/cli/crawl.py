"""The commands for a raw crawl, from `blocklist` to `clean`."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import quintain
from quintain.cli import options as o
from quintain.cli.output import closing, show, show_table
from quintain.cli.reporting import Report, with_json
from quintain.progress import counted

app = Typer()

_LANGUAGES_SHOWN, _ENTRIES_SHOWN = 20, 10


@app.command()
@with_json
@o.including(o.row_filter, o.cluster)
def blocklist(
    table: o.Table,
    lists: Annotated[
        list[str] | None, Argument(metavar="[LIST...]", help="Files or folders of domains and URLs.")
    ] = None,
    url_column: o.UrlColumn = "url",
    prefix: o.Prefix = "",
    **shared: Any,
) -> Report:
    """Write each URL's domain, and flag the rows that a list blocks. Lists add to those of earlier runs."""
    done = quintain.blocklist(table, *lists or (), url_column=url_column, prefix=prefix, **shared)
    yield done
    if not lists:
        show(f"Wrote {prefix}domain for {counted(done.rows, 'row')} {closing(done)}")
        return
    blocked = counted(done.flagged, "blocked page")
    show(f"Flagged {blocked} among {counted(done.rows, 'row')} {closing(done)}")
    if done.reasons:
        show_table(
            ["commonest entries", "documents"], ([r.name, f"{r.documents:,}"] for r in done.reasons[:_ENTRIES_SHOWN])
        )
    show("Readers such as export and train leave them out.")


@app.command()
@with_json
@o.including(o.row_filter, o.cluster)
def extract(
    table: o.Table,
    extractor: Annotated[str, Option(help="trafilatura, or the much quicker resiliparse.")] = "trafilatura",
    max_bytes: Annotated[int, Option(help="A larger page gets no text.")] = 5_000_000,
    timeout: Annotated[float, Option(help="A page that takes more seconds gets no text; 0 for no limit.")] = 30,
    prefix: o.Prefix = "",
    **shared: Any,
) -> Report:
    """Write each page's main text, from its HTML."""
    done = quintain.extract(table, extractor=extractor, max_bytes=max_bytes, timeout=timeout, prefix=prefix, **shared)
    yield done
    show(f"Found a text for {counted(done.documents, 'row')} {closing(done)}")
    if done.without_text:
        show_table(["without text", "pages"], ([reason, f"{count:,}"] for reason, count in done.without_text.items()))


@app.command()
@with_json
@o.from_text
def language(table: o.Table, **shared: Any) -> Report:
    """Write each text's language, with a confidence score."""
    done = quintain.language(table, **shared)
    yield done
    rows, found = sum(done.documents.values()), list(done.documents.items())
    show(f"Found the language of {counted(rows, 'row')} {closing(done)}")
    if rest := found[_LANGUAGES_SHOWN:]:
        found[_LANGUAGES_SHOWN:] = [(f"{len(rest)} more", sum(count for _, count in rest))]
    show_table(["language", "documents", "of rows"], ([code, f"{n:,}", f"{n / rows:.2%}"] for code, n in found))


@app.command()
@with_json
@o.including(o.row_filter, o.cluster)
def clean(
    table: o.Table,
    c4: Annotated[bool | None, Option(help="Remove the lines that C4's rules reject; off at first.")] = None,
    repeated_lines: Annotated[
        int | None, Option(metavar="N", help="Remove the lines that N or more different documents have.")
    ] = None,
    repeated_spans: Annotated[
        int | None, Option(metavar="N", help="Cut passages of N words or more, such as 50, that occur earlier.")
    ] = None,
    emails: Annotated[bool | None, Option(help="Replace email addresses; on at first.")] = None,
    ips: Annotated[bool | None, Option(help="Replace public IP addresses; on at first.")] = None,
    crlf: Annotated[bool | None, Option(help="Turn CRLF into LF; on at first.")] = None,
    text_column: Annotated[str | None, Option(help="The column of text to read; text at first.")] = None,
    prefix: o.Prefix = "",
    **shared: Any,
) -> Report:
    """Write clean_text: the text without emails and IP addresses. A later run keeps the options."""
    done = quintain.clean(**{key: value for key, value in locals().items() if key != "shared"}, **shared)
    yield done
    show(f"Cleaned {counted(done.rows, 'row')} {closing(done)}")
    if done.emptied:
        show(f"That left {counted(done.emptied, 'text')} empty.")
    rows = ([name, f"{count:,}", f"{documents:,}"] for name, (count, documents) in done.removed.items())
    show_table(["column", "sum", "documents"], rows)
    show(f"The cleaned text is in {prefix}clean_text.")
