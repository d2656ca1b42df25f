"""The input of `dedup` and `decontaminate`: a column of text, or conversations flattened into text."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from quintain.columns.chat.conversations import (
    Conversations,
    Message,
    find_conversations,
    has_no_weight,
    layouts_in,
    parts_of,
    text_of,
)
from quintain.engine.udfs.udf import Udf, udf
from quintain.progress import counted, say
from quintain.table.arrow_types import image_columns
from quintain.table.snapshot import Snapshot


@dataclass(frozen=True)
class TextInput:
    columns: list[str]
    conversations: Conversations | None = None
    # Whether the rows may have images or the like.
    has_media: bool = False
    # The columns with the images that go with a text that is no conversation.
    images: tuple[str, ...] = ()

    @classmethod
    def of(cls, table: Snapshot, named: str) -> "TextInput":
        """Finds what to read: the named column, or the conversations of a table that has no "text"."""
        if named in table.schema.names:
            kind = table.field(named).type
            is_chat = isinstance(kind, pa.ListType | pa.LargeListType) and pa.types.is_struct(kind.value_type)
        else:
            is_chat = named == "text" and bool(layouts_in(table))
        if not is_chat:
            table.require_text(named)
            images = tuple(column for column in image_columns(table.schema) if column != named)
            return cls([named], has_media=bool(images), images=images)
        found = find_conversations(table, named)
        types = " ".join(str(table.field(layout[0]).type) for layout in found.layouts)
        return cls(found.columns, found, bool(found.images or re.search("image|audio|video|file", types)))

    def note_unread(self, table: Snapshot) -> None:
        """Warns if the table has text in some rows and conversations in others, since only the text is read."""
        if self.columns == ["text"] and not self.conversations and (layouts := layouts_in(table)):
            column = layouts[0][0]
            if unread := table.dataset.count_rows(f"text IS NULL AND {column} IS NOT NULL"):
                say(
                    f'Note: {counted(unread, "row")} with a conversation in "{column}" and no text will not be looked '
                    "at. For those, run this again with --text-column and --prefix."
                )

    def _texts(self, flatten: Callable[[list[Message], Any], str], arrays: tuple[pa.Array, ...]) -> pa.Array:
        if self.conversations is None:
            return arrays[0]
        rows = self.conversations.read(arrays)
        return pa.array([flatten(messages, tools) if messages else None for messages, tools in rows], pa.string())

    def exact(self, *arrays: pa.Array) -> pa.Array:
        """Gives texts that are equal only if the conversations' roles, contents and tools are."""
        return self._texts(_with_roles, arrays)

    def said(self, *arrays: pa.Array) -> pa.Array:
        """Gives the messages without the system message and the tools, which many different conversations share."""
        return self._texts(lambda messages, _: _joined([m for m in messages if m["role"] != "system"]), arrays)

    def everything(self, *arrays: pa.Array) -> pa.Array:
        """Gives the text of every message."""
        return self._texts(lambda messages, _: _joined(messages), arrays)

    def media_hash(self, prefix: str) -> Udf:
        """Declares a hash of each row's images, since the same words about another image are no duplicate."""
        columns = [*self.columns, *filter(None, [self.conversations.images])] if self.conversations else self.images
        declare = udf(pa.string(), name=f"{prefix}media_hash", inputs=columns, version=1, role="intermediate")
        return declare(self._media_hashes if self.conversations else _image_hashes)

    def _media_hashes(self, *arrays: pa.Array) -> list[str]:
        assert self.conversations
        count, rows = len(self.columns), []
        images = arrays[count].to_pylist() if len(arrays) > count else [None] * len(arrays[0])
        for (messages, _), own in zip(self.conversations.read(arrays[:count]), images, strict=True):
            parts = [part for message in messages for part in parts_of(message) if text_of(part) is None]
            rows.append(_images_in(own) or parts)
        return list(map(_hash, rows))


def _images_in(value: Any) -> list[Any]:
    """An image's bytes stand for it, and not the name of the file that they came from."""
    stored = value if isinstance(value, list) else [value] * (value is not None)
    return [(isinstance(image, dict) and image.get("bytes")) or image for image in stored]


def _image_hashes(*columns: pa.Array) -> list[str]:
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    return [_hash([image for value in row for image in _images_in(value)]) for row in rows]


def _hash(images: list[Any]) -> str:
    return hashlib.sha256(_as_json(images).encode()).hexdigest()[:32]


def _as_json(value: Any) -> str:
    def plain(each: Any) -> str:
        return hashlib.sha256(each).hexdigest() if isinstance(each, bytes) else str(each)

    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=plain)


def _contents(message: Message) -> list[str]:
    """Returns a message's texts, and the function and arguments of each tool call, without its random id."""
    texts = [text for part in parts_of(message) if (text := text_of(part))]
    calls = calls if isinstance(calls := message.get("tool_calls") or [], list) else [calls]
    return texts + [_as_json(each.get("function", each) if isinstance(each, dict) else each) for each in calls]


def _joined(messages: list[Message]) -> str:
    return "\n".join(text for message in messages for text in _contents(message))


def _rest(message: Message) -> str:
    """Spells out the message's other fields that a template or the labels may depend on."""
    rest = {key: value for key, value in message.items() if key in ("name", "thinking") or key.startswith("reasoning")}
    return (_as_json(rest) if rest else "") + " (no weight)" * has_no_weight(message)


def _with_roles(messages: list[Message], tools: Any) -> str:
    turns = [f"{message['role']}: {_joined([message])}{_rest(message)}" for message in messages]
    return "\x1e".join([*turns, *([_as_json(tools)] if tools else [])])
