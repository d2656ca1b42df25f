"""The UDF that turns a conversation into token ids and a mask of the assistant's tokens."""

import re
import secrets
from bisect import bisect_left
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import AddedToken

from quintain.columns.chat.conversations import Conversations, Message, count_images, has_no_weight, place_images
from quintain.columns.chat.template import Template
from quintain.columns.tokens.tokenizer import Tokenizer, open_tokenizer_json
from quintain.errors import QuintainError

IMAGE_TOKEN = "<image>"


class ChatEncoder:
    """Encodes conversations so that only the template can write a special token. In a message, it is ordinary text.

    Special tokens in messages are hidden while the template runs. Those that the template wrote are then renamed to
    random aliases, which the tokenizer maps back to the real ids. No id depends on the random part.
    """

    def __init__(self, tokenizer: Tokenizer, template: Template, image_tokens: int, layout: Conversations) -> None:
        self._layout = layout
        self._template, self._render, self._image_tokens = template, template.compile(), image_tokens
        self._tokenizer = open_tokenizer_json(tokenizer.definition)
        # A post-processor may trim offsets, which must cover every character here.
        self._tokenizer.post_processor = None
        special = {id: each for id, each in self._tokenizer.get_added_tokens_decoder().items() if each.special}
        self._ids = {each.content: id for id, each in special.items()}
        self._spellings = {id: each.content for id, each in special.items()}
        self._alias, self._hidden, self._answer = (f"q{secrets.token_hex(12)}q" for _ in range(3))
        self._tokenizer.add_tokens(
            [
                AddedToken(f"{self._alias}{id}q", lstrip=each.lstrip, rstrip=each.rstrip, normalized=each.normalized)
                for id, each in special.items()
            ]
        )
        aliases = [self._tokenizer.token_to_id(f"{self._alias}{id}q") for id in special]
        self._real_ids = np.arange(max([tokenizer.vocab_size, *aliases]) + 1, dtype=np.int32)
        self._real_ids[aliases] = list(special)
        self._special = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        self._closing = re.compile(rf"\s*{self._alias}\d+q")

    def __call__(self, *inputs: pa.Array) -> tuple[Any, ...]:
        """Takes the conversations' columns, followed by the column of images if there is one."""
        columns = list(inputs)
        counts = count_images(columns.pop()).tolist() if self._layout.images else [0] * len(inputs[0])
        rows = []
        for (messages, tools), count in zip(self._layout.read(columns), counts, strict=True):
            ids, mask = self._encode(place_images(messages, count), tools, count) if messages else (None, None)
            rows.append((None,) * 4 if ids is None else (ids, len(ids), mask, count))
        types = pa.list_(pa.int32()), pa.int32(), pa.list_(pa.bool_()), pa.int32()
        return tuple(pa.array([row[at] for row in rows], kind) for at, kind in enumerate(types))

    def _encode(self, messages: list[Message], tools: Any, images: int) -> tuple[np.ndarray, np.ndarray]:
        if any(message.get("tool_calls") for message in messages) and "tool_calls" not in self._template.text:
            raise QuintainError("The chat template would leave out tool calls. Give another with --chat-template.")
        turns = [{**self._hide(message), "content": self._joined(message["content"])} for message in messages]
        text = self._text(turns, tools := self._hide(tools))
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        ids, offsets = self._real_ids[encoding.ids], np.array(encoding.offsets).reshape(-1, 2)
        mask = np.zeros(len(ids), bool)
        for at in (at for at, turn in enumerate(turns) if turn["role"] == "assistant" and not has_no_weight(turn)):
            start, stop = self._answer_span(text, turns, tools, at)
            mask |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        if not images:
            return ids, mask
        if (placeholders := ids == self._ids[IMAGE_TOKEN]).sum() != images:
            raise QuintainError("The chat template drops or repeats an image. Give another with --chat-template.")
        repeats = np.where(placeholders, self._image_tokens, 1)
        return ids.repeat(repeats), (mask & ~placeholders).repeat(repeats)

    def _hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._hide(key): self._hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._hide(each) for each in value]
        if isinstance(value, str):
            return self._special.sub(lambda found: f"{self._hidden}{self._ids[found[0]]}q", value)
        return value

    def _joined(self, parts: list[str | None]) -> str:
        """Joins a message's content into one string, with a line break between two texts in a row."""
        return "".join(
            IMAGE_TOKEN if part is None else "\n" * (before is not None) + self._hide(part)
            for before, part in zip([None, *parts], parts, strict=False)
        )

    def _text(self, turns: list[Message], tools: Any) -> str:
        text = self._special.sub(lambda found: f"{self._alias}{self._ids[found[0]]}q", self._render(turns, tools))
        return re.sub(rf"{self._hidden}(\d+)q", lambda found: self._spellings[int(found[1])], text)

    def _answer_span(self, text: str, turns: list[Message], tools: Any, at: int) -> tuple[int, int]:
        """Finds the characters of one answer and its closing special token, by rendering again with it replaced."""
        other = [*turns[:at], {"role": "assistant", "content": self._answer}, *turns[at + 1 :]]
        before, found, after = self._text(other, tools).partition(self._answer)
        if not found:
            raise QuintainError("The chat template leaves out an answer. Try --chat-template chatml.")
        start = _common_prefix(text, before)
        stop = len(text) - _common_prefix(text[::-1], after[::-1])
        closing = self._closing.match(text, stop := max(start, stop))
        return start, closing.end() if closing else stop


def _common_prefix(text: str, other: str) -> int:
    """Returns the length of the two texts' common prefix."""
    return bisect_left(range(1, len(other) + 1), True, key=lambda count: not text.startswith(other[:count]))
