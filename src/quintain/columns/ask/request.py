"""A request's fields besides its messages, and how they give way to a server that refuses one of them."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from quintain import private
from quintain.columns.ask.formats import ResponseFormat
from quintain.errors import QuintainError, cause

# Ollama ignores the second, and OpenAI refuses the first beside it.
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_ABOUT_THE_FORMAT = re.compile(r"response_format|schema|strict", re.IGNORECASE)
_RESERVED = {"model": "Use --model.", "messages": "Use --prompt and --system.", "stream": "Answers are read whole."}


@dataclass(frozen=True)
class ExtraBody:
    """Further fields for the server. One that is None is left out of the request."""

    fields: dict[str, Any]

    @classmethod
    def of(cls, given: Mapping[str, Any] | str | None) -> "ExtraBody":
        example = """Give a JSON object, as in --extra-body '{"reasoning_effort": "low"}'."""
        try:
            loaded = json.loads(given) if isinstance(given, str) else {} if given is None else dict(given)
            text = json.dumps(loaded, allow_nan=False)
        except (ValueError, TypeError) as error:
            raise QuintainError(f"Cannot read --extra-body: {cause(error)}. {example}") from None
        if not isinstance(loaded, dict):
            raise QuintainError(f"--extra-body holds no fields. {example}")
        if private.HIDDEN in text:
            raise QuintainError(
                f"--extra-body had a secret, which is not recorded. Put it in place of {private.HIDDEN}."
            )
        for name, fix in _RESERVED.items():
            if name in loaded and loaded[name] is not False:
                raise QuintainError(f'--extra-body cannot set "{name}". {fix}')
        return cls(json.loads(text))

    @property
    def secrets(self) -> set[str]:
        return set(_secrets_in("", self.fields))

    @property
    def public(self) -> dict[str, Any]:
        """The fields as they are recorded. A new secret is thus no change to the column."""
        return _hidden("", self.fields, self.secrets)


def _secrets_in(name: str, value: Any) -> Iterator[str]:
    """Looks at every level by itself, since `private` searches only so deep."""
    yield from private.secrets_in(name, value)
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _secrets_in(key, member)
    elif isinstance(value, list):
        for member in value:
            yield from _secrets_in(name, member)


def _hidden(name: str, value: Any, secrets: set[str]) -> Any:
    if isinstance(value, dict):
        return {_hidden("", key, secrets): _hidden(key, member, secrets) for key, member in value.items()}
    if isinstance(value, list):
        return [_hidden(name, member, secrets) for member in value]
    is_secret = value in secrets if isinstance(value, str) else private.is_secret(name, value)
    return private.HIDDEN if is_secret else value


@dataclass(frozen=True)
class Request:
    model: str
    temperature: float | None
    max_tokens: int
    # The ways to ask for the answer's form that the server has not refused. The first is used.
    formats: tuple[ResponseFormat, ...]
    extra: ExtraBody
    # The names under which `max_tokens` is sent.
    limit_names: tuple[str, ...] = _TOKEN_LIMITS

    def body(self, messages: list[dict[str, str]]) -> dict[str, Any]:
        fields: dict[str, Any] = {"model": self.model, "messages": messages, "temperature": self.temperature}
        if all(self.extra.fields.get(name) is None for name in _TOKEN_LIMITS):
            fields |= dict.fromkeys(self.limit_names, self.max_tokens)
        if self.formats:
            fields["response_format"] = self.formats[0].field
        return {name: value for name, value in (fields | self.extra.fields).items() if value is not None}

    @property
    def wraps_answer(self) -> bool:
        return bool(self.formats) and self.formats[0].is_wrapped

    def after_refusal(self, complaint: str) -> "Request | None":
        """Returns the request without what the server complains of, or None if the user chose that."""
        ours = self.body([]).keys() - self.extra.fields.keys()
        named = [name for name in _TOKEN_LIMITS if name in complaint]
        if named and ours.issuperset(_TOKEN_LIMITS):
            return replace(self, limit_names=tuple(name for name in _TOKEN_LIMITS if name != named[0]))
        if "response_format" in ours and self.formats[1:] and _ABOUT_THE_FORMAT.search(complaint):
            return replace(self, formats=self.formats[1:])
        if "temperature" in ours and self.temperature == 0 and "temperature" in complaint.lower():
            return replace(self, temperature=None)
        return None
