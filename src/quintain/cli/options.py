"""The arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

Table = Annotated[str, Argument(metavar="TABLE", help="The Lance table: a path or s3://...", show_default=False)]
Workers = Annotated[int | None, Option(help="The most tasks to run at once. 0 runs them in this process.")]
Address = Annotated[str | None, Option(help="The Ray cluster to use, if not RAY_ADDRESS or a private one.")]
TextColumn = Annotated[str, Option(help="The column of text to read.")]
Prefix = Annotated[str, Option(help="Put before the new columns' names.", show_default=False)]
Where = Annotated[str | None, Option(help="A SQL filter. Other rows stay null.")]
