"""The `quintain` program: its commands, and the exit status for each kind of error."""

import atexit
import gc
import os
import sys

from typer import Typer

from quintain.cli import classifiers, crawl, curation, data, enrichment, explore, maintenance, model, training
from quintain.errors import QuintainError, cause
from quintain.progress import say

app = Typer(
    help="From raw text to a trained language model on one Lance table.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (data, curation, crawl, enrichment, classifiers, explore, training, model, maintenance):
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
