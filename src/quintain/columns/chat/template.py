"""Finds a chat template, and renders it as Hugging Face does."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from quintain.columns.tokens.loading import tokenizer_file
from quintain.errors import QuintainError, cause
from quintain.progress import say

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
)
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# Some templates print today's date, which would make the tokens differ from day to day.
_TODAY = date(2024, 7, 26)


@dataclass(frozen=True)
class Template:
    text: str
    # The spellings of bos_token, eos_token and the like.
    tokens: dict[str, str]

    def compile(self) -> Callable[[list[dict[str, Any]], Any], str]:
        # Templates come with downloaded tokenizers, so they run in a sandbox.
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        names = {**self.tokens, "raise_exception": _refuse, "strftime_now": _TODAY.strftime}
        # Hugging Face's own tag marks the answers, which are found here without it.
        text = re.sub(
            r"(\{%[-+]?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), self.text
        )
        try:
            template = jinja.from_string(text, {**names, "add_generation_prompt": False})
        except jinja2.TemplateSyntaxError as error:
            raise QuintainError(f"The chat template is not valid Jinja: {cause(error)}. Fix it.") from None
        return lambda messages, tools: template.render(messages=messages, tools=tools)


def _refuse(message: str) -> None:
    raise QuintainError(f"The chat template refuses this conversation: {message}")


def find_template(tokenizer: str, chosen: str | None) -> Template:
    """Loads a chat template. `chosen` is "chatml", a file, or None for the tokenizer's own."""
    file = tokenizer_file(tokenizer, "tokenizer_config.json")
    config = json.loads(file.read_bytes()) if file else {}
    spelt = {key: each.get("content") if isinstance(each, dict) else each for key, each in config.items()}
    tokens = {key: each for key, each in spelt.items() if key.endswith("_token") and isinstance(each, str)}
    if chosen == "chatml":
        return Template(CHATML, tokens)
    if chosen is not None and not Path(chosen).is_file():
        raise QuintainError(f"There is no chat template {chosen}. Give chatml, or a file that holds a Jinja template.")
    file = Path(chosen) if chosen else tokenizer_file(tokenizer, "chat_template.jinja")
    text = file.read_text("utf-8-sig") if file else config.get("chat_template")
    if isinstance(text, list):
        text = next((each["template"] for each in text if each["name"] == "default"), None)
    if text is None:
        say(f"Note: {tokenizer} has no chat template, so ChatML is used.")
    return Template(CHATML if text is None else text, tokens)
