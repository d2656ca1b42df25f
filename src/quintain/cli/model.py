"""The commands that train a model and use it."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import quintain
from quintain.cli.options import Address, Table, Workers
from quintain.cli.output import show
from quintain.progress import counted, duration

app = Typer()


@app.command()
def train(
    table: Table,
    out: Annotated[str, Option(metavar="DIR", help="For the metrics and the checkpoint. A run there carries on.")],
    model: Annotated[str | None, Option(help="tiny (the default) or gpt2, each with its own recipe.")] = None,
    where: Annotated[str | None, Option(help="A SQL filter, in place of NOT is_dup AND NOT is_contaminated.")] = None,
    steps: Annotated[int | None, Option(help="200 for tiny; one epoch for gpt2.")] = None,
    seq_len: Annotated[int | None, Option(help="The tokens in a block.")] = None,
    batch_size: Annotated[int | None, Option(help="The blocks in a step, over all workers.")] = None,
    learning_rate: Annotated[float | None, Option(help="At its peak.")] = None,
    seed: Annotated[int | None, Option(help="For the first weights and the order of the data.")] = None,
    validation: Annotated[float | None, Option(help="The share of documents to hold out; 0.005 by default.")] = None,
    packing: Annotated[str | None, Option(help="concat for text and balanced for conversations by default.")] = None,
    too_long: Annotated[str | None, Option(help="For documents over a block: split, truncate, drop or error.")] = None,
    isolate_documents: Annotated[bool | None, Option(help="Keep attention within each document.")] = None,
    column: Annotated[str | None, Option(help="The column of token ids, if not input_ids.")] = None,
    vocab_size: Annotated[int | None, Option(help="For tokens that Quintain did not make.")] = None,
    eos_id: Annotated[int | None, Option(help="For tokens that Quintain did not make.")] = None,
    checkpoint_every: Annotated[int, Option(help="The steps between checkpoints.")] = 500,
    workers: Annotated[int | None, Option(help="All GPUs, or one CPU worker. 0 trains in this process.")] = None,
    address: Address = None,
) -> None:
    """Train a GPT-2 on the table's tokens, under Ray Train."""
    done = quintain.train(
        table,
        out,
        model=model,
        where=where,
        steps=steps,
        seq_len=seq_len,
        batch_size=batch_size,
        learning_rate=learning_rate,
        seed=seed,
        validation=validation,
        packing=packing,
        too_long=too_long,
        isolate_documents=isolate_documents,
        column=column,
        vocab_size=vocab_size,
        eos_id=eos_id,
        checkpoint_every=checkpoint_every,
        workers=workers,
        address=address,
    )
    held_out = "no document was held out" if done.val_loss is None else f"validation loss {done.val_loss:.3f}"
    taken = f"{counted(done.steps, 'step')} done, in {duration(done.seconds)}"
    show(f"{taken}: loss {done.loss:.3f}, {held_out}. Saved in {out}.")


@app.command()
def generate(
    run: Annotated[str, Argument(metavar="DIR", help="The --out of a training run.")],
    prompt: Annotated[str, Argument(metavar="PROMPT")],
    tokens: Annotated[int, Option(help="The most tokens to add.")] = 64,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, Option(help="Sample among this many likeliest tokens.")] = 50,
    seed: int = 0,
) -> None:
    """Continue a prompt with a trained model."""
    from quintain.training.generate import generate

    show(generate(run, prompt, tokens=tokens, temperature=temperature, top_k=top_k, seed=seed))


@app.command()
def demo(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to put the table and the run.")] = Path(
        "quintain-demo"
    ),
    steps: Annotated[int | None, Option(help="The training steps; 200 by default.")] = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Run the whole pipeline, small, on Python's own documentation and library."""
    from quintain.pipelines.demo import demo

    for line in demo(folder, steps, workers, address):
        show(line)
