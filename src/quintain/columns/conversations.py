"""The ways in which a table stores conversations, brought to one form."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from quintain.errors import QuintainError
from quintain.progress import counted
from quintain.table.snapshot import Snapshot

# A message's "content" is a list of texts, with None where an image stands.
Message = dict[str, Any]

_FORMS = "a list of {role, content} messages, or of the Cauldron's {user, assistant} turns"
_IMAGE_PARTS = ("image", "image_url", "input_image")


def find_columns(table: Snapshot, named: str) -> tuple[str, str | None]:
    """The column of conversations, and that of their images if there is one."""
    names = table.schema.names
    column = next((name for name in ("messages", "texts") if name in names), None) if named == "text" else named
    if column is None:
        raise QuintainError(
            f'{table.name} has no column "messages" or "texts". Name the one that holds {_FORMS}, with --text-column.'
        )
    kind = table.field(column).type
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind) or kind in (pa.string(), pa.large_string())):
        raise QuintainError(f'Column "{column}" holds {kind}, and a conversation is {_FORMS}.')
    return column, next((name for name in ("images", "image") if name in names), None)


def count_images(images: pa.Array) -> np.ndarray:
    """Of each row, in a column of single images or of lists."""
    counts = images.value_lengths().fill_null(0) if hasattr(images, "value_lengths") else images.is_valid()
    return counts.to_numpy(zero_copy_only=False).astype(np.int32)


def read_messages(stored: Any, images: int) -> list[Message]:
    """Unless the messages say where the images stand, they open the user's first one."""
    try:
        turns = json.loads(stored) if isinstance(stored, str) else stored
    except ValueError:
        turns = None
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise QuintainError(f"A conversation must be {_FORMS}.")
    messages = [message for turn in turns for message in _messages(_without_nulls(turn))]
    placed = sum(message["content"].count(None) for message in messages)
    if images and not placed and messages:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first["content"][:0] = [None] * images
    elif placed != images:
        raise QuintainError(
            f'The messages have a place for {counted(placed, "image")}, and the row has {images} in "images". Store '
            "each image's bytes in that column, in the order of the messages."
        )
    return messages


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct each field that any has, and templates ask whether a key is there."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _messages(turn: dict[str, Any]) -> list[Message]:
    if isinstance(turn.get("role"), str):
        return [{**turn, "content": _content(turn.get("content", ""))}]
    if not turn.keys() & {"user", "assistant"}:
        raise QuintainError(f"A turn has the fields {', '.join(turn) or 'none'}, but a conversation must be {_FORMS}.")
    return [{"role": role, "content": _content(turn[role])} for role in ("system", "user", "assistant") if role in turn]


def _content(content: Any) -> list[str | None]:
    return [_part(part) for part in (content if isinstance(content, list) else [content])]


def _part(part: Any) -> str | None:
    if isinstance(part, dict) and part.get("type") in _IMAGE_PARTS:
        return None
    if not isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        raise QuintainError(f'A message has a part of type "{kind}". Only text and images can be tokenized.')
    return text
