"""The UDF that turns a conversation into token ids and a mask of the assistant's tokens."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from tokenizers import AddedToken

from quintain.columns.chat.answers import AnswerFinder, pattern_of
from quintain.columns.chat.conversations import IMAGE_TOKEN, Conversations, Message, count_images, place_images
from quintain.columns.chat.dialect import Dialect, Probe
from quintain.columns.chat.template import Render, Template
from quintain.columns.tokens.tokenizer import Tokenizer, open_tokenizer_json
from quintain.errors import QuintainError

# An answer may hold its own reasoning between these, which the model must write as the tokens that they are.
_REASONING_TAGS = ("<think>", "</think>", "[THINK]", "[/THINK]")


@dataclass(frozen=True)
class CompiledTemplate:
    """A template, for conversations with tools or for those without, and what has been found out about it."""

    render: Render
    dialect: Dialect
    answers: AnswerFinder

    @classmethod
    def of(cls, template: Template, has_tools: bool, special_tokens: Iterable[str]) -> "CompiledTemplate":
        probe = Probe(template.compile(has_tools), has_tools)
        dialect = Dialect.of(probe)
        return cls(
            probe.render, dialect, AnswerFinder(probe, dialect, special_tokens, template.tokens.get("eos_token"))
        )


class ChatEncoder:
    """Encodes conversations so that only the template can write a special token. In a message, it is ordinary text.

    Special tokens in messages are hidden while the template runs. Those that the template wrote are then renamed to
    random aliases, which the tokenizer maps back to the real ids. No id depends on the random part.
    """

    def __init__(self, tokenizer: Tokenizer, template: Template, image_tokens: int, layout: Conversations) -> None:
        self._layout = layout
        self._template, self._image_tokens = template, image_tokens
        self._tokenizer = open_tokenizer_json(tokenizer.definition)
        # A post-processor may trim offsets, which must cover every character here.
        self._tokenizer.post_processor = None
        special = {id: each for id, each in self._tokenizer.get_added_tokens_decoder().items() if each.special}
        self._ids = {each.content: id for id, each in special.items()}
        self._spellings = {id: each.content for id, each in special.items()}
        self._alias, self._hidden = (f"q{secrets.token_hex(12)}q" for _ in range(2))
        self._tokenizer.add_tokens(
            [
                AddedToken(f"{self._alias}{id}q", lstrip=each.lstrip, rstrip=each.rstrip, normalized=each.normalized)
                for id, each in special.items()
            ]
        )
        aliases = [self._tokenizer.token_to_id(f"{self._alias}{id}q") for id in special]
        self._real_ids = np.arange(max([tokenizer.vocab_size, *aliases]) + 1, dtype=np.int32)
        self._real_ids[aliases] = list(special)
        self._special = re.compile(pattern_of(self._ids))
        self._hidden_token = re.compile(rf"{self._hidden}(\d+)q")
        self._compiled = {
            has_tools: CompiledTemplate.of(template, has_tools, self._ids) for has_tools in {False, bool(layout.tools)}
        }

    def __call__(self, *inputs: pa.Array) -> tuple[Any, ...]:
        """Takes the conversations' columns, followed by the column of images if there is one."""
        columns = list(inputs)
        counts = count_images(columns.pop()).tolist() if self._layout.images else [0] * len(inputs[0])
        rows = []
        for (messages, tools), count in zip(self._layout.read(columns), counts, strict=True):
            ids, mask = self.encode(messages, tools, count) if messages else (None, None)
            rows.append((None,) * 4 if ids is None else (ids, len(ids), mask, count))
        types = pa.list_(pa.int32()), pa.int32(), pa.list_(pa.bool_()), pa.int32()
        return tuple(pa.array([row[at] for row in rows], kind) for at, kind in enumerate(types))

    def encode(self, messages: list[Message], tools: Any, images: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns one conversation's ids, and its mask of the tokens to learn."""
        has_calls = any(message.get("tool_calls") for message in messages)
        if has_calls and "tool_calls" not in self._template.text_for(bool(tools)):
            raise QuintainError("The chat template would leave out tool calls. Give another with --chat-template.")
        template, tools = self._compiled[bool(tools)], self._hide(tools)
        dialect = template.dialect
        turns = [dialect.adapt(self._hide_in(dialect.with_arguments(turn))) for turn in place_images(messages, images)]
        text = template.render(turns, tools, False)
        edges = [edge for span in template.answers.spans(text, turns, tools) for edge in span]
        # Every second piece is an answer.
        pieces = [self._with_aliases(text[start:stop]) for start, stop in pairwise([0, *edges, len(text)])]
        encoding = self._tokenizer.encode("".join(pieces), add_special_tokens=False)
        ids, offsets = self._real_ids[encoding.ids], np.array(encoding.offsets).reshape(-1, 2)
        mask, ends = np.zeros(len(ids), bool), list(accumulate(map(len, pieces)))
        for start, stop in zip(ends[:-1:2], ends[1::2], strict=True):
            mask |= (offsets[:, 1] > start) & (offsets[:, 0] < stop)
        if not images:
            return ids, mask
        if (placeholders := ids == self._ids[IMAGE_TOKEN]).sum() != images:
            raise QuintainError("The chat template drops or repeats an image. Give another with --chat-template.")
        repeats = np.where(placeholders, self._image_tokens, 1)
        return ids.repeat(repeats), (mask & ~placeholders).repeat(repeats)

    def _hide_in(self, message: Message) -> Message:
        return self._hide(message, _REASONING_TAGS if message["role"] == "assistant" else ())

    def _hide(self, value: Any, kept: tuple[str, ...] = ()) -> Any:
        if isinstance(value, str):
            return self._special.sub(
                lambda found: found[0] if found[0] in kept else f"{self._hidden}{self._ids[found[0]]}q", value
            )
        if isinstance(value, dict):
            return {self._hide(key): self._hide(field, kept) for key, field in value.items()}
        return [self._hide(item, kept) for item in value] if isinstance(value, list) else value

    def _with_aliases(self, text: str) -> str:
        """Renames the template's special tokens, and spells out those that were hidden in the messages."""
        text = self._special.sub(lambda found: f"{self._alias}{self._ids[found[0]]}q", text)
        return self._hidden_token.sub(lambda found: self._spellings[int(found[1])], text)
