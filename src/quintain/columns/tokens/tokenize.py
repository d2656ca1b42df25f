"""`tokenize`: the `input_ids` and `n_tokens` columns, of text or of conversations."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.columns.chat.conversations import IMAGE_TOKEN, find_conversations, layouts_in
from quintain.columns.tokens.encoder import Encoder
from quintain.columns.tokens.loading import find_tokenizer, special_tokens_of, with_special_tokens
from quintain.columns.tokens.tokenizer import Tokenizer, stored_path
from quintain.engine.backfill.backfill import Backfilled, backfill
from quintain.engine.udfs.fingerprint import ingredients
from quintain.engine.udfs.udf import Udf, udf
from quintain.errors import QuintainError, require_at_least
from quintain.progress import counted, say
from quintain.table import corpus, filters, roles
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Call
from quintain.table.store import Location
from quintain.table.wrong_values import is_chat_of_earlier_release

DEFAULT_TOKENIZER = "gpt2"
# Where ids often repeat, as in indented code, Lance would choose run lengths, at twice the size of bit packing.
_STORED_IDS = pa.list_(pa.field("item", pa.int32(), metadata={"lance-encoding:rle-threshold": "0"}))


def tokenize(
    table: Location,
    tokenizer: Location | None = None,
    *,
    text_column: str | None = None,
    chat: bool = False,
    chat_template: Location | None = None,
    image_tokens: int = 64,
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    on_error: str = "raise",
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Backfilled:
    """Write each text's token ids, with no start or end token, and their number.

    Args:
        table: A Lance table's path or URI.
        tokenizer: "gpt2", a tiktoken encoding, a Hugging Face repository, or a local tokenizer.json. By default it is
            the one that made the column, and otherwise GPT-2's.
        text_column: The column to read. By default it is `text`, or its last edit, such as `clean_text`; the tokens
            then go stale when the text is edited again.
        chat: Read conversations, in OpenAI's, ShareGPT's, Alpaca's or the Cauldron's layout, with their `tools`
            and `images`. Also write `assistant_mask` and `n_images`.
        chat_template: "chatml" or a Jinja file, in place of the tokenizer's own template.
        image_tokens: The placeholder tokens that stand for one image.
        prefix: Put before the columns' names.
        on_error: "raise", or "null" to record the conversations that cannot be read and go on.
        where, replace, workers, address, wait: As in `backfill`.
    """
    require_at_least(1, image_tokens=image_tokens)
    snapshot = Snapshot(table)
    if chat:
        template = None if chat_template is None else str(chat_template)
        name = str(tokenizer or snapshot.details(f"{prefix}input_ids").get("tokenizer", DEFAULT_TOKENIZER))
        tokens = _chat_encoding(snapshot, name, text_column or "text", prefix, template, image_tokens)
        tokens = _carrying_on(snapshot, tokens)
    elif chat_template is not None:
        raise QuintainError("A chat template is for conversations. Pass --chat too.")
    else:
        text = _text_to_read(snapshot, text_column, prefix)
        if text not in snapshot.schema.names and layouts_in(snapshot):
            snapshot.field(text, "For conversations, pass --chat.")
        snapshot.require_text(text)
        tokens = encoding_with(snapshot, tokenizer_for(snapshot, tokenizer, prefix), text_column, prefix)
        if text_column is None and text != corpus.TEXT:
            say(f"Tokenizing {text}, the last edit of the text.")
            if where is None:  # the other rows have no edited text
                where = snapshot.provenance[text].covered
    done = backfill(
        table,
        tokens,
        where=where,
        replace=replace,
        on_error=on_error,
        timeout=0,
        workers=workers,
        address=address,
        wait=wait,
    )
    if chat:
        _report_unanswered(snapshot.at(done.version), f"{prefix}assistant_mask", filters.checked(snapshot, where))
    return done


def _report_unanswered(table: Snapshot, mask: str, where: str | None) -> None:
    conversations = answered = 0
    for batch in table.dataset.to_batches([mask], where, batch_size=2048):
        masks = batch[0].drop_null()
        conversations += len(masks)
        answered += len(np.unique(pc.list_parent_indices(masks).filter(masks.flatten())))
    if answered < conversations:
        say(
            f"Note: {conversations - answered:,} of {counted(conversations, 'conversation')} have no answer to learn "
            "from: no message has a role such as assistant or gpt and a weight other than 0. To leave them out, "
            f"filter with: array_has({filters.name(mask)}, true)"
        )


def _stored(table: Snapshot, found: Tokenizer) -> dict[str, Any]:
    """Stores the tokenizer beside the table, and returns the details about it that the column records."""
    found.save(table.store, stored_path(found.digest))
    ids = {"vocab_size": found.vocab_size, "eos_id": found.eos_id, "bos_id": found.bos_id}
    return {"tokenizer": found.name, "tokenizer_digest": found.digest, **ids}


def tokenizer_for(table: Snapshot, named: Location | None, prefix: str) -> Tokenizer:
    """Returns the tokenizer that the user named, or else the table's copy of the one that made the column."""
    details = table.details(f"{prefix}input_ids")
    if named is None and "tokenizer_digest" in details and not details.get("chat"):
        stored = Tokenizer.load(table.store, stored_path(details["tokenizer_digest"]))
        return dataclasses.replace(stored, name=details["tokenizer"])
    return find_tokenizer(str(named or details.get("tokenizer", DEFAULT_TOKENIZER)))


def _text_to_read(table: Snapshot, named: str | None, prefix: str) -> str:
    """Returns the corpus's text. Of several edits side by side, tokens stay with the one that they were made from."""
    made_from = corpus.text_behind(table, f"{prefix}input_ids")
    if named is None and made_from and made_from in roles.last_edits(table, corpus.TEXT):
        return made_from
    return corpus.text_column(table, named)


def encoding_with(table: Snapshot, found: Tokenizer, text_column: str | None, prefix: str) -> Udf:
    """Returns the UDF for the tokens of a column, or with None for those of the corpus's text."""
    outputs = {f"{prefix}input_ids": _STORED_IDS, f"{prefix}n_tokens": pa.int32()}
    encoder = udf(
        outputs,
        name="tokenize",
        inputs=[_text_to_read(table, text_column, prefix)],
        version=1,
        # Only the ids matter: not the tokenizer's name, and not which library works them out.
        identity={"tokenizer": found.digest},
        role={f"{prefix}input_ids": "tokens", f"{prefix}n_tokens": "token_count"},
        details=_stored(table, found),
    )(Encoder)
    # Even `text` is recorded if it was named, since the tokens then stay those of that column.
    named = () if text_column is None else ("--text-column", text_column)
    command = (*commands.arguments("tokenize", tokenizer=found.name), *named, *commands.arguments(prefix=prefix))
    return encoder.bind(tokenizer=found).for_command(command)


def _chat_encoding(table: Snapshot, name: str, named: str, prefix: str, chosen: str | None, image_tokens: int) -> Udf:
    from quintain.columns.chat.encoder import ChatEncoder, CompiledTemplate
    from quintain.columns.chat.template import CHATML, CHATML_TOKENS, find_template

    stored = find_conversations(table, named)
    found = find_tokenizer(name, for_chat=True)
    template = find_template(name, chosen, bool(stored.tools))
    if stored.tools and "tools" not in template.text_for(has_tools=True):
        say(f'Note: the chat template has no place for tools, so column "{stored.tools}" is left out.')
        stored = dataclasses.replace(stored, tools=None)
    texts = [
        column if column == named else corpus.last_edit(table, column, "--text-column") for column in stored.columns
    ]
    images, inputs = stored.images, [*texts, *filter(None, [stored.images])]
    needed = [*(CHATML_TOKENS if template.text == CHATML else ()), *([IMAGE_TOKEN] if images else [])]
    undeclared = [token for token in template.special_tokens if token not in [*needed, *special_tokens_of(found)]]
    found, special = with_special_tokens(found, *needed, *undeclared)
    compiled = [CompiledTemplate.of(template, tools, special_tokens_of(found)) for tools in {False, bool(stored.tools)}]
    outputs = {
        "input_ids": _STORED_IDS,
        "n_tokens": pa.int32(),
        "assistant_mask": pa.list_(pa.bool_()),
        "n_images": pa.int32(),
    }
    options = {"tokenizer": name, "text_column": named, "chat_template": chosen, "image_tokens": image_tokens}
    encoder = udf(
        {prefix + output: kind for output, kind in outputs.items()},
        name="tokenize_chat",
        inputs=inputs,
        version=3,
        identity={
            "tokenizer": found.digest,
            "template": digest(template.text, template.tokens, *filter(None, [template.tool_use])),
            "image_tokens": str(image_tokens),
        },
        role={f"{prefix}input_ids": "tokens", f"{prefix}n_tokens": "token_count", f"{prefix}n_images": "length"},
        details={
            **_stored(table, found),
            "bos_id": None,  # the template writes its own
            "chat": True,
            "special_tokens": special,
            "images": images,
            "image_token_id": special.get(IMAGE_TOKEN),
            "image_tokens": image_tokens,
            "ends_open": any(variant.answers.ends_open for variant in compiled),
        },
    )(ChatEncoder).for_command(commands.arguments("tokenize", "--chat", **options, prefix=prefix))
    return encoder.bind(tokenizer=found, template=template, image_tokens=image_tokens, layout=stored)


def _carrying_on(table: Snapshot, encoder: Udf) -> Udf:
    """Returns the UDF under an earlier version, if that gave the same values as today's, so that they are kept."""
    from quintain.columns.chat.earlier_releases import holds_wrong_tokens
    from quintain.columns.chat.template import CHATML

    column = encoder.columns[0]
    made_by = table.provenance[column].fingerprint if column in table.provenance else None
    first = dataclasses.replace(encoder, version="1", nullable=(False, True)[: len(encoder.inputs)])
    second = dataclasses.replace(encoder, version="2")
    for version in (encoder, second, first):
        if made_by == digest(ingredients(version)):
            return encoder if holds_wrong_tokens(table, column, lambda: encoder) else version
    # Version 3 differs only with images or with a model's own template.
    return second if encoder.parameters["template"].text == CHATML and not encoder.details["images"] else encoder


def has_wrong_chat_tokens(table: Snapshot, column: str) -> bool:
    """Whether an earlier release made the column of conversations, and `tokenize` would now correct it."""
    provenance = table.provenance[column]
    call = Call.parse(provenance.command) if is_chat_of_earlier_release(provenance) else None
    if call is None:
        return False
    from quintain.columns.chat.earlier_releases import holds_wrong_tokens

    option = call.options.get
    options = option("tokenizer", "gpt2"), option("text_column", "text"), option("prefix", ""), option("chat_template")
    todays_udf = functools.partial(_chat_encoding, table, *options, option("image_tokens", 64))
    try:
        return holds_wrong_tokens(table, provenance.outputs[0], todays_udf)
    except QuintainError as error:
        say(f'Note: column "{column}" is from an earlier release, and cannot be checked. {error}')
        return False
