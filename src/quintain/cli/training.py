"""The commands that train a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

import quintain
from quintain.cli import options
from quintain.cli.options import Address, Table, Version, Workers
from quintain.cli.output import show
from quintain.progress import counted, duration

app = Typer()

_NOTHING_HELD_OUT = "nothing was held out to validate on"


@app.command()
def train(
    context: Context,
    table: Table,
    out: Annotated[str, Option(metavar="DIR", help="For the metrics and the checkpoints. A run there carries on.")],
    where: Annotated[str | None, Option(help="A SQL filter, in place of NOT is_dup AND NOT is_contaminated.")] = None,
    mix: options.Mix = None,
    version: Version = None,
    column: Annotated[str | None, Option(help="The column of token ids, if not input_ids.")] = None,
    packing: Annotated[str | None, Option(help="concat for text and balanced for conversations by default.")] = None,
    too_long: Annotated[str | None, Option(help="For documents over a block: split, truncate, drop or error.")] = None,
    isolate_documents: Annotated[bool | None, Option(help="Keep attention within each document.")] = None,
    validation: Annotated[float | None, Option(help="The share of documents to hold out; 0.005 by default.")] = None,
    vocab_size: Annotated[int | None, Option(help="For tokens that Quintain did not make.")] = None,
    eos_id: Annotated[int | None, Option(help="For tokens that Quintain did not make.")] = None,
    repeat: options.Repeat = None,
    model: Annotated[str | None, Option(help="tiny (the default), gpt2, gpt2-medium, gpt2-large or gpt2-xl.")] = None,
    layers: Annotated[int | None, Option(help="In place of the model's own.")] = None,
    heads: Annotated[int | None, Option(help="In place of the model's own.")] = None,
    width: Annotated[int | None, Option(help="In place of the model's own.")] = None,
    steps: Annotated[int | None, Option(help="200 for tiny; one epoch for the others.")] = None,
    seq_len: Annotated[int | None, Option(help="The tokens in a block.")] = None,
    batch_size: Annotated[int | None, Option(help="The blocks in a step, over all workers.")] = None,
    optimizer: Annotated[str | None, Option(help="adamw (the default) or muon.")] = None,
    learning_rate: Annotated[float | None, Option(help="AdamW's, at its peak.")] = None,
    muon_learning_rate: Annotated[float | None, Option(help="Muon's, at its peak; 0.02 by default.")] = None,
    warmup_steps: Annotated[int | None, Option(help="200 for GPT-2, and at most a tenth of the run.")] = None,
    weight_decay: Annotated[float | None, Option(help="On matrices; 0.1 by default.")] = None,
    beta1: Annotated[float | None, Option(help="AdamW's; 0.9 by default.")] = None,
    beta2: Annotated[float | None, Option(help="AdamW's; 0.95 by default.")] = None,
    clip: Annotated[float | None, Option(help="The largest norm of a gradient; 1 by default, 0 for no limit.")] = None,
    seed: Annotated[int | None, Option(help="For the first weights and the order of the data.")] = None,
    from_run: Annotated[
        str | None, Option("--from", metavar="DIR", help="Start from a run, a checkpoint or a Hugging Face GPT-2.")
    ] = None,
    skip_steps: Annotated[int | None, Option(help="Skip this many steps' data first.")] = None,
    checkpoint_every: Annotated[int, Option(help="The steps between checkpoints.")] = 500,
    keep_checkpoints: Annotated[int, Option(help="How many of the latest to keep.")] = 3,
    validate_every: Annotated[int | None, Option(help="The steps between validation losses.")] = None,
    micro_batch: Annotated[int | None, Option(help="The most rows in one pass; by default what fits.")] = None,
    compile: Annotated[bool | None, Option(help="Use torch.compile; by default on GPUs.")] = None,
    device: Annotated[str, Option(help="auto, cpu or gpu. gpu waits for GPUs, and never takes CPUs.")] = "auto",
    workers: Annotated[int | None, Option(help="All GPUs, or one CPU worker. 0 trains in this process.")] = None,
    address: Address = None,
    wait: Annotated[float, Option(help="Seconds to wait for the cluster to have the workers.")] = 600,
) -> None:
    """Train a GPT-2 on the table's tokens, under Ray Train."""
    arguments = {name: value for name, value in context.params.items() if name != "mix"}
    arguments |= {"table": options.sources(table, mix) if mix else table, "version": options.version(version)}
    done = quintain.train(**arguments)
    held_out = f"validation loss {done.val_loss:.3f}" if done.val_loss is not None else _NOTHING_HELD_OUT
    taken = f"{counted(done.steps, 'step')} done, in {duration(done.seconds)}"
    show(f"{taken}: loss {done.loss:.3f}, {held_out}. Saved in {out}.")


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="For the table and the run.")] = Path("quintain-demo"),
    steps: Annotated[int | None, Option(help="The training steps; 200 by default.")] = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Run the whole pipeline, small, on Python's own documentation and library."""
    from quintain.pipelines.demo import demo

    for line in demo(folder, steps, workers, address):
        show(line)
