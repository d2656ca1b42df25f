"""`ask`: a column of a language model's answers to a prompt about each row."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.columns.ask.answers import Answers
from quintain.columns.ask.client import Asker, Server, TrialAsker
from quintain.columns.ask.prompt import Prompt
from quintain.columns.ask.request import ExtraBody, Request
from quintain.engine.backfill.backfill import Backfilled, backfill
from quintain.engine.backfill.targets import is_unchanged, require_own_name
from quintain.engine.udfs.udf import Udf, udf
from quintain.errors import require_at_least
from quintain.progress import counted, say
from quintain.table import filters
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Call
from quintain.table.store import Location

_MAX_CHARS = 16_000
_TOKENS = {"prompt_tokens": pa.int64(), "answer_tokens": pa.int64()}


@dataclass(frozen=True)
class Asked(Backfilled):
    # The rows in which a value was cut after `max_chars`.
    cut: int = 0


def ask(
    table: Location,
    name: str,
    *,
    prompt: str,
    model: str,
    base_url: str,
    choices: Sequence[str | int] | None = None,
    schema: Mapping[str, Any] | Location | None = None,
    system: str | None = None,
    temperature: float = 0,
    max_tokens: int = 1024,
    extra_body: Mapping[str, Any] | str | None = None,
    max_chars: int | None = None,
    cut: bool | None = None,
    concurrency: int = 32,
    rate_limit: float | None = None,
    retries: int = 6,
    timeout: float = 600,
    api_key: str | None = None,
    sample: int | None = None,
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Asked:
    """Write a model's answer for each row. A refused, cut-off or invalid one is null, and a rerun asks only for those.

    Args:
        table: A Lance table's path or URI.
        name: The name of the new column.
        prompt: Names columns in braces, as in "Rate this: {text}". A row with a null in one of them gets null.
        model, base_url: The model's name, and the address of an OpenAI-compatible server.
        choices: The answers to choose from. If all are integers, so is the column.
        schema: A JSON Schema for the answer, or a file that holds one. It decides the column's type.
        system: A system message.
        temperature, max_tokens: The model's sampling, and the most tokens in an answer, with its reasoning.
        extra_body: Further fields of each request, such as `{"reasoning_effort": "low"}`. One that is None is left out.
            A secret among them is never stored.
        max_chars: Cut each column's value after this many characters. By default, a row with a value of over 16,000
            is not asked about, and is null.
        cut: Whether a value over the limit is cut, or makes its row null. By default it is cut if `max_chars` is given.
        concurrency, rate_limit, retries: As in `udf`.
        api_key: By default, the variable OPENAI_API_KEY. It is never stored.
        sample: Ask about this many rows, estimate the tokens and the time for all, and write nothing.
        timeout, where, replace, workers, address, wait: As in `backfill`.
    """
    require_at_least(1, max_tokens=max_tokens, max_chars=max_chars)
    require_at_least(0, temperature=temperature)
    template = Prompt(prompt, max_chars or _MAX_CHARS, may_cut=max_chars is not None if cut is None else cut)
    snapshot, answers = Snapshot(table), Answers.of(choices, schema)
    require_own_name(snapshot, name, "ask")
    template.check(snapshot)
    extra = ExtraBody.of(extra_body)
    key = (api_key or os.environ.get("OPENAI_API_KEY", "")).strip() or None
    server = Server(base_url, key, frozenset(extra.secrets))
    # An answer that is cut off is null, so `max_tokens` changes no answer that is kept.
    stated: dict[str, Any] = {"model": model, "prompt": prompt, "system": system, "temperature": float(temperature)}
    stated |= {
        "max_chars": template.max_chars,
        "choices": answers.choices or None,
        "schema": answers.schema and json.dumps(answers.schema),
    }
    # The order of the fields makes no other column. It is recorded as given, since a schema among them depends on it.
    in_identity = {"extra_body": json.dumps(extra.public, sort_keys=True)} if extra.fields else {}
    limits: dict[str, Any] = {"concurrency": concurrency, "rate_limit": rate_limit, "retries": retries}
    tried = pa.struct({"answer": answers.type, "problem": pa.string(), **_TOKENS})
    outputs = {f"sample of {name}": tried} if sample else {name: answers.type}
    request = Request(model, temperature, max_tokens, answers.formats, extra)

    def declare(first_max_chars: int) -> Udf:
        details: dict[str, Any] = {"model": model, "prompt": prompt}
        if first_max_chars != template.max_chars:
            details["first_max_chars"] = first_max_chars
        identity = stated | in_identity | {"max_chars": first_max_chars}
        declared = udf(
            outputs, name="ask", inputs=template.columns, version=1, identity=identity, details=details, **limits
        )
        return declared(Asker).bind(server=server, prompt=template, answers=answers, system=system, request=request)

    asker = declare(template.max_chars) if sample else _keeping_answers(snapshot, name, template, declare)
    # A command that names a limit allows the cut, and the default limit is never named.
    said_cut = None if template.may_cut == (template.max_chars != _MAX_CHARS) else template.may_cut
    said_extra = json.dumps(extra.public) if extra.fields else None
    command = commands.arguments(
        "ask", name, **stated, extra_body=said_extra, cut=said_cut, base_url=base_url, max_tokens=max_tokens, **limits
    )
    asker = dataclasses.replace(asker, command=command, stop_on=server.explain)
    running: dict[str, Any] = {
        "where": where,
        "replace": replace,
        "on_error": "null",
        "timeout": timeout,
        "workers": workers,
        "address": address,
        "wait": wait,
    }
    done = backfill(
        table, dataclasses.replace(asker, function=TrialAsker) if sample else asker, sample=sample, **running
    )
    where = filters.checked(snapshot, where)
    long_rows = _report_long(snapshot.at(done.version), name, template, where, done) if done.rows else 0
    if done.sample is not None:
        done = dataclasses.replace(
            done, columns=[name], sample=_estimate(done.sample, snapshot.dataset.count_rows(where))
        )
    return Asked(**vars(done), cut=long_rows if template.may_cut else 0)


def _keeping_answers(table: Snapshot, name: str, template: Prompt, declare: Callable[[int], Udf]) -> Udf:
    """Returns the UDF. A new limit that changes the prompt of no answered row keeps the column's fingerprint.

    `declare` takes the limit to put in the fingerprint.
    """
    provenance = table.provenance.get(name)
    if provenance and (call := Call.parse(provenance.command)):
        last = call.options.get("max_chars", _MAX_CHARS)
        same = declare(provenance.details.get("first_max_chars", last))
        lower = dataclasses.replace(template, max_chars=min(last, template.max_chars))
        answered = f"{filters.name(name)} IS NOT NULL"
        if is_unchanged(table, same, None) and (last == template.max_chars or not lower.count_long(table, answered)):
            return same
    return declare(template.max_chars)


def _report_long(table: Snapshot, name: str, template: Prompt, where: str | None, done: Backfilled) -> int:
    """Says how many rows were cut or, if that is not allowed, not asked about. Returns that number."""
    if not template.may_cut and done.sample is None:
        if not done.failed:
            return 0
        where = filters.all_of([where, f"{filters.name(name)} IS NULL"])
    if rows := template.count_long(table, where):
        outcome = "The model gets only that many." if template.may_cut else f"Such a row is null. {template.fix}"
        say(f"Note: {counted(rows, 'row')} had a value of over {template.max_chars:,} characters. {outcome}")
    return rows


def _estimate(sample: pa.Table, rows: int) -> pa.Table:
    """Prints the tokens that all rows would take, and returns the sample with a column for each of its results."""
    tried = pa.table(sample.columns[-1].flatten(), sample.schema.types[-1].names)
    if tried["prompt_tokens"].null_count < len(tried):
        prompts, answers = (round((pc.sum(tried[name]).as_py() or 0) * rows / len(tried)) for name in _TOKENS)
        say(f"All {counted(rows, 'row')} would take about {prompts:,} prompt tokens and {answers:,} answer tokens.")
    return pa.table([*sample.columns[:-1], *tried.columns], [*sample.column_names[:-1], *tried.column_names])
