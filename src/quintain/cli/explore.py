"""The commands that look at a table and change nothing."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from quintain.cli.options import Table
from quintain.cli.output import show, show_table
from quintain.errors import QuintainError
from quintain.progress import counted

app = Typer()


@app.command()
def packing(
    table: Table,
    out: Annotated[Path | None, Option("-o", "--out", metavar="FILE.png", help="Draw the first blocks here.")] = None,
    where: Annotated[str | None, Option(help="A SQL filter for the documents.")] = None,
    column: Annotated[str, Option(help="The column of token ids.")] = "input_ids",
    seq_len: Annotated[int, Option(help="The tokens in a block.")] = 1024,
    batch_size: Annotated[int, Option(help="The blocks in a step, over all ranks.")] = 8,
    world_size: Annotated[int | None, Option(help="The ranks to compare images over; up to 8 by default.")] = None,
    max_images: Annotated[int | None, Option(help="The most images in a block.")] = None,
    too_long: Annotated[
        str | None, Option(help="split (for text), truncate, drop (for conversations) or error.")
    ] = None,
    seed: int = 0,
) -> None:
    """Show what each way of packing would pad, cut and drop."""
    from quintain.explore.packing import try_packings
    from quintain.explore.packing_picture import draw

    if out and (out.suffix.lower() != ".png" or not out.parent.is_dir()):
        raise QuintainError(f"Cannot draw to {out}. Name a .png file in a local folder that exists.")
    trials = try_packings(
        table,
        where=where,
        column=column,
        seq_len=seq_len,
        batch_size=batch_size,
        world_size=world_size,
        max_images=max_images,
        too_long=too_long,
        seed=seed,
    )
    given = trials[0].stats
    show(
        f"{counted(given.documents, 'document')} and {counted(given.tokens, 'token')} in blocks of {seq_len:,}, with "
        f'too_long="{trials[0].too_long}":'
    )
    header = ["packing", "blocks", "padding", "cut documents", "cut tokens", "dropped documents", "dropped tokens"]
    rows = []
    for trial in trials:
        stats = trial.stats
        counts = stats.cut_documents, stats.cut_tokens, stats.dropped_documents, stats.dropped_tokens
        images = [f"{stats.images / stats.blocks:.1f}", f"{trial.image_spread:.1f}"] if stats.images else []
        rows.append([trial.packing, f"{stats.blocks:,}", f"{stats.padding:.3%}", *(f"{n:,}" for n in counts), *images])
    show_table(header + ["images a block", "image spread"] * bool(given.images), rows)
    if given.images:
        show("Image spread is how many more images a step's busiest rank has than its idlest, on average.")
    if out:
        out.write_bytes(draw(trials, seq_len))
        show(f"Drew the first blocks in {out}.")
