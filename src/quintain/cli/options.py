"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

from quintain.errors import QuintainError

Table = Annotated[str, Argument(metavar="TABLE", help="The Lance table: a path or s3://...", show_default=False)]
Workers = Annotated[int | None, Option(help="The most tasks to run at once. 0 runs them in this process.")]
Address = Annotated[str | None, Option(help="The Ray cluster to use, if not RAY_ADDRESS or a private one.")]
TextColumn = Annotated[str, Option(help="The column of text to read.")]
Prefix = Annotated[str, Option(help="Put before the new columns' names.", show_default=False)]
Where = Annotated[str | None, Option(help="A SQL filter. Other rows stay null.")]
OnFailedRow = Annotated[str, Option(help="raise, or null to record failed rows and go on.")]
Version = Annotated[str | None, Option(help="The table's version or tag; the latest by default.")]
Tokenizer = Annotated[str, Option(help="gpt2, a tiktoken encoding, a Hugging Face name or a tokenizer.json.")]

# For reading files.
Sources = Annotated[
    list[str], Argument(metavar="SOURCE...", help="Files, folders and globs: local, s3:// or hf://datasets/...")
]
SourceText = Annotated[str | None, Option(help="The column to store as `text`.")]
SourceId = Annotated[str | None, Option(help="The column to store as `id`.")]
Columns = Annotated[str | None, Option(help="The other columns to keep, with commas between.")]
Limit = Annotated[int | None, Option(help="Take only the first so many rows of these sources.")]
OnBadInput = Annotated[str, Option(help="raise, or skip broken lines and files and list them.")]
Format = Annotated[str | None, Option(help="parquet, arrow, json, csv, tsv or text, if the names don't say.")]
Encoding = Annotated[str, Option(help="Of JSON, CSV and text files.")]
Delimiter = Annotated[str | None, Option(help="What parts the cells of CSV. Found from the header.")]
Quotes = Annotated[bool | None, Option(help="Whether double quotes enclose the cells of CSV and TSV, as is usual.")]
ColumnNames = Annotated[str | None, Option(help="For CSV and TSV with no header: the columns' names, such as id,text.")]
Types = Annotated[str | None, Option(help="Types for some columns, such as score=float64,year=int64.")]
SkipLines = Annotated[int, Option(help="The lines above the header of CSV and TSV.")]


def version(text: str | None) -> int | str | None:
    return int(text) if text and text.isdecimal() else text


def names(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip() for name in listed.split(",") if name.strip()]


def types(listed: str | None) -> dict[str, str]:
    pairs = [each.rpartition("=") for each in names(listed) or []]
    if not all(name for name, _, _ in pairs):
        raise QuintainError(f'Cannot read --types "{listed}". Write it like score=float64,year=int64.')
    return {name: kind for name, _, kind in pairs}
