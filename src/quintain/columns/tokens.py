"""`tokenize`: the `input_ids` and `n_tokens` columns."""

from dataclasses import replace

import pyarrow as pa

from quintain.columns.encoder import Encoder
from quintain.columns.tokenizer import Tokenizer, stored_path
from quintain.columns.tokenizer_sources import find_tokenizer
from quintain.engine.backfill import Backfilled, backfill
from quintain.engine.udf import Udf, udf
from quintain.table.provenance import command_line
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

# Where ids often repeat, as in indented code, Lance would choose run lengths, at twice the size of bit packing.
_STORED_IDS = pa.list_(pa.field("item", pa.int32(), metadata={"lance-encoding:rle-threshold": "0"}))


def tokenize(
    table: Location,
    tokenizer: Location = "gpt2",
    *,
    text_column: str = "text",
    prefix: str = "",
    where: str | None = None,
    workers: int | None = None,
    address: str | None = None,
) -> Backfilled:
    """Write each text's token ids, with no start or end token, and their number.

    Args:
        table: A Lance table's path or URI.
        tokenizer: "gpt2", a tiktoken encoding, a Hugging Face repository, or a local tokenizer.json.
        text_column: The column to read.
        prefix: Put before the names `input_ids` and `n_tokens`.
        where: A SQL filter. Other rows stay null.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
    """
    snapshot = Snapshot(table)
    snapshot.require_text(text_column)
    tokens = encoding_with(snapshot, find_tokenizer(str(tokenizer)), text_column, prefix)
    return backfill(table, tokens, where=where, timeout=0, workers=workers, address=address)


def encoding_with(table: Snapshot, found: Tokenizer, text_column: str, prefix: str) -> Udf:
    """The tokenizing UDF. The tokenizer is stored beside the table, for those who read the column."""
    found.save(table.store, stored_path(found.digest))
    outputs = {f"{prefix}input_ids": _STORED_IDS, f"{prefix}n_tokens": pa.int32()}
    declared = udf(outputs, name="tokenize", inputs=[text_column], version=1)(Encoder)
    return replace(
        declared,
        parameters={"tokenizer": found},
        # Only the ids matter: not the tokenizer's name, and not which library works them out.
        identity={"tokenizer": found.digest},
        command=command_line("tokenize", tokenizer=found.name, text_column=text_column, prefix=prefix),
        details={
            "tokenizer": found.name,
            "tokenizer_digest": found.digest,
            "vocab_size": found.vocab_size,
            "eos_id": found.eos_id,
            "bos_id": found.bos_id,
        },
    )
