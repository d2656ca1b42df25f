"""`ask` against mocks that behave as OpenAI, vLLM, SGLang, Ollama and gateways do."""

import json
import shlex
from pathlib import Path

import pytest
from aiohttp import web

import quintain as qt
from quintain.columns.ask.formats import formats_for
from quintain.columns.ask.replies import answer_text
from tests.columns.ask.test_ask import SCHEMA, failures
from tests.model_server import completion, error
from tests.support import append, cli, read, states


@pytest.fixture
def ask(table, server):
    return lambda name="answer", **options: qt.ask(
        table, name, **{"prompt": "{id}", "model": "m", "base_url": server.url, "workers": 0, **options}
    )


def text_of(*arguments, **fields):
    return answer_text(json.loads(completion(*arguments, **fields).body))


@pytest.mark.parametrize(
    "content",
    [
        "<think>\nLet me see.\n</think>\n\nYes.",
        "\n<think></think><think>More.</think>Yes.",
        "The template opened this\n</think>\n\nYes.",
        "Should I write <think> here?\n</think>\nYes.",
        "So be it. </think> Yes.",
        "[THINK]Hm.[/THINK]Yes.",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "Yes."}],
        [{"type": "reasoning", "text": "Hm."}, {"type": "text", "text": "Ye"}, "s."],
    ],
)
def test_reasoning_is_no_part_of_the_answer(content):
    assert text_of(content) == "Yes."


@pytest.mark.parametrize(
    "content",
    [
        "Models write <think>a plan</think> first.",
        "The tag </think> ends it, and `</think>` is its name.",
        "An example:\n<think>\nA plan.\n</think>\nAn answer.",
        '{"last": "x.</think>"}',
    ],
)
def test_an_answer_may_speak_of_reasoning(content):
    assert text_of(content) == content


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        *((("Half", why), "broke the answer off") for why in ("abort", "error", "repetition", "tool_calls")),
        (("Half", "model_length"), "cut off"),
        (("<think>Hm",), "within the model's reasoning"),
        (([{"type": "refusal", "refusal": "I cannot"}],), "refused: 'I cannot'"),
    ],
)
def test_an_unfinished_answer_is_none(arguments, reason):
    with pytest.raises(qt.QuintainError, match=reason):
        text_of(*arguments)


def test_choices_follow_reasoning_and_a_rerun_asks_for_what_was_broken_off(ask, server, table):
    odd = {"r1": lambda: completion("yes", "abort"), "r2": lambda: completion(None, reasoning_content="yes")}
    server.reply = lambda id, _: odd[id]() if id in odd else '<think>no?</think>{"answer": "yes"}'
    ask(choices=["yes", "no"])
    assert read(table, "answer")[:4] == ["yes", None, None, "yes"] and "abort" in failures(table)["r1"]
    server.take()
    server.reply = lambda id, _: completion("no", None)
    ask(choices=["yes", "no"])
    assert sorted(server.take()) == ["r1", "r2"] and read(table, "answer")[:3] == ["yes", "no", "no"]


def test_one_failed_row_alone_is_null_but_replaces_no_answers(ask, server, table):
    server.reply = lambda id, _: completion("Half", "abort")
    assert ask(where="n = 1").failed == ask(where="n = 1").failed == 1
    server.reply = lambda id, _: id if "?" not in id else completion("Half", "abort")
    ask(where="n = 1")
    with pytest.raises(qt.QuintainError, match="failed on every row"):
        ask(where="n = 1", prompt="{id}?")
    assert read(table, "answer")[1] == "r1"


@pytest.mark.parametrize(
    "reply",
    [
        lambda: error(500, "Bad bytes"),
        lambda: error(403, "Bad bytes were flagged"),
        lambda: error(429, "Request too large: Bad bytes"),
        lambda: web.json_response({"error": {"message": "Bad bytes", "code": 502}}),
    ],
)
def test_a_row_that_always_fails_is_null_and_stops_no_run(reply, ask, server, table):
    server.reply = lambda id, _: reply() if id == "r13" else id
    assert "Bad bytes" in ask(retries=1, sample=4).sample["problem"][1].as_py()
    for _ in range(2):
        assert ask(retries=1).failed == 1 and "Bad bytes" in failures(table)["r13"]
    assert read(table, "answer").count(None) == 1


@pytest.mark.parametrize("status", [400, 500])
def test_a_server_that_begins_to_fail_every_request_stops_the_run(status, ask, server, table):
    def reply(id, number):
        return error(status, "Bad bytes") if id == "r1" else id if number < 20 else error(status, "All is lost")

    server.reply = reply
    with pytest.raises(qt.QuintainError, match=f"answered {status}: All is lost\\.") as raised:
        ask(retries=0, concurrency=1)
    assert "--base-url" not in str(raised.value) and server.url not in str(raised.value)


def test_a_spent_quota_is_not_retried(ask, server):
    server.reply = lambda *_: error(429, "You exceeded your current quota.", "insufficient_quota")
    with pytest.raises(qt.QuintainError, match=r"429: You exceeded your current quota\. Add credit"):
        ask(concurrency=1)
    assert len(prompts := server.take()) == len(set(prompts)) <= 2


def as_a_reasoning_model(body):
    form = body.get("response_format", {}).get("json_schema")
    if "max_tokens" in body:
        return "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
    if "temperature" in body:
        return "Unsupported value: 'temperature' does not support that with this model."
    if form and (form["schema"].get("type") != "object" or (form["strict"] and "maxItems" in str(form))):
        return "Invalid schema for response_format 'answer'."
    return None


def test_what_a_server_refuses_of_our_own_fields_gives_way(ask, server, table, capsys):
    server.objection, server.reply = as_a_reasoning_model, lambda *_: '{"answer": ["a"]}'
    assert not ask(schema={"type": "array", "items": {"type": "string"}, "maxItems": 2}, concurrency=1).failed
    assert read(table, "answer") == [["a"]] * 40 and len(server.answered) == 40 and len(server.requests) == 44
    assert server.requests[-1]["max_completion_tokens"] == 1024
    assert capsys.readouterr().err.count("refuses a temperature of 0") == 1
    with pytest.raises(qt.QuintainError, match="'temperature' does not support"):
        ask("warm", temperature=0.7)


def test_the_limit_reaches_a_server_that_knows_only_its_old_name(ask, server):
    ask(max_tokens=7)
    assert server.requests[-1]["max_tokens"] == 7
    server.objection = lambda body: "max_completion_tokens" in body and "Extra inputs: max_completion_tokens"
    assert not ask("other", max_tokens=8).failed and server.requests[-1]["max_tokens"] == 8


def test_a_complaint_about_one_row_changes_no_other_request(ask, server):
    server.reply = lambda id, _: error(400, "Bad input: the temperature is high") if id == "r0" else id
    assert ask(concurrency=1).failed == 1
    assert all(request["temperature"] == 0 for request in server.requests if request["prompt"] != "r0")


@pytest.mark.parametrize(
    "score",
    [
        {"oneOf": [{"type": "integer"}, {"type": "null"}]},
        {"$ref": "#/$defs/tags", "description": "Tags"},
        {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
        {"type": "string", "format": "uri"},
        {"type": ["object", "null"], "properties": {"a": {"type": "string"}}},
    ],
)
def test_strict_is_asked_for_only_where_openai_allows_it(score):
    schema = SCHEMA | {"$defs": {"tags": {"type": "string"}}}
    assert formats_for(schema)[0].strict
    assert not formats_for(schema | {"properties": schema["properties"] | {"score": score}})[0].strict


def test_extra_fields_are_sent_and_are_part_of_the_column(ask, server, table):
    options = "--prompt={id}", "--model=m", f"--base-url={server.url}", "--workers=0"
    cli("ask", table, "answer", *options, '--extra-body={"reasoning_effort": "low", "temperature": null}')
    assert server.requests[0]["reasoning_effort"] == "low" and "temperature" not in server.requests[0]
    assert not ask(extra_body={"temperature": None, "reasoning_effort": "low"}).rows
    assert ask(extra_body={"reasoning_effort": "high"}).rows == 40
    append(table, 40, 42)
    server.take()
    qt.refresh(table, base_url=server.url, workers=0)
    assert [request["reasoning_effort"] for request in server.requests] == ["high"] * 2
    assert "extra_body={'reasoning_effort': 'high'}" in qt.recipe(table)


def test_a_secret_among_them_is_sent_and_never_recorded(ask, server, table):
    server.reply = lambda id, _: error(400, "No use of open-sesame") if id == "r1" else id
    ask(extra_body={"provider": {"api_key": "open-sesame"}, "top_k": 5})
    assert server.requests[0]["provider"] == {"api_key": "open-sesame"}
    assert not [path for path in Path(table).rglob("*") if path.is_file() and b"open-sesame" in path.read_bytes()]
    append(table, 40, 41)
    with pytest.raises(qt.QuintainError, match="had a secret"):
        qt.refresh(table, base_url=server.url, workers=0)
    server.take()
    server.reply = lambda id, _: id
    cli(*shlex.split(qt.status(table)["columns"][-1]["remedy"].replace("<hidden>", "another"))[1:], "--workers=0")
    assert sorted(server.take()) == ["r1", "r40"] and states(table) == {"answer": "complete"}


@pytest.mark.parametrize("extra_body", ["{", "[1]", {"stream": True}, {"messages": []}, {"api_key": "<hidden>"}])
def test_extra_fields_that_cannot_work_are_refused(extra_body, ask, server):
    with pytest.raises(qt.QuintainError, match="--extra-body"):
        ask(extra_body=extra_body)
    assert not server.requests
