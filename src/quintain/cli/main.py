"""The `quintain` program: its commands, and the exit status for each kind of error."""

import atexit
import gc
import os
import sys
from typing import Any

from typer import Typer
from typer.core import TyperGroup

from quintain.cli import classifiers, crawl, curation, data, enrichment, explore, maintenance, model, readers, training
from quintain.errors import QuintainError, cause
from quintain.progress import say

# The commands, in the order of the work.
SECTIONS = {
    "Start here": "demo prepare",
    "Bring data in": "ingest blocklist extract attach",
    "Curate": "language quality dedup decontaminate clean",
    "Score and choose": "ask fit-classifier classify embed derive",
    "Run your own code, and cut rows up": "backfill expand chunk",
    "Look inside": "status show sql search report",
    "Train": "tokenize packing train ablate eval generate trace",
    "Take it elsewhere": "export export-model recipe",
    "Keep the table up": "refresh delete versions restore drop compact reclaim",
}


class _InSections(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), self.commands[name].help) for name in names.split()])


app = Typer(
    cls=_InSections,
    help="From a raw crawl to a trained language model on one Lance table.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (data, curation, crawl, enrichment, classifiers, readers, explore, training, model, maintenance):
    app.add_typer(commands.app)


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # Otherwise Python ends by searching every imported module for cycles, which is a tenth of a short command's time.
    atexit.register(gc.freeze)
    # At the default of 700 new objects, the collector would search the imported modules over and over as they load.
    gc.set_threshold(50_000)
    try:
        app()
    except QuintainError as error:
        say(f"Error: {error}")
        sys.exit(2)
    except OSError as error:
        say(f"Error: {cause(error)}. Finished work is kept: fix that and run the same command again.")
        sys.exit(2 if isinstance(error, PermissionError | NotADirectoryError | FileNotFoundError) else 1)
