"""The UDF that asks an OpenAI-compatible server, and tells a row's fault from the server's."""

import asyncio
import concurrent.futures
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import openai

from quintain import private
from quintain.columns.ask import replies
from quintain.columns.ask.answers import Answers
from quintain.columns.ask.prompt import Prompt
from quintain.columns.ask.request import Request
from quintain.engine.calls.service import is_out_of_quota
from quintain.errors import QuintainError
from quintain.progress import say

_ABOUT_THE_ROW = re.compile(r"context[ _](length|size|window)|content[ _](filter|policy|management)", re.IGNORECASE)
# OpenAI's 429 for one prompt that alone is over the limit for a minute.
_TOO_LARGE = re.compile(r"request too large", re.IGNORECASE)
_REJECTED = (400, 413, 422)
# A busy server may answer one request and not the next, so these never show that a row is at fault.
_BUSY = (429, 503, 529)
_FIXES = {
    401: "Set OPENAI_API_KEY",
    402: "Add credit to the account",
    403: "Check OPENAI_API_KEY",
    404: "Check --base-url and --model",
    405: "Check --base-url",
    429: "Lower --rate-limit",
    **dict.fromkeys(_REJECTED, "Change what the server names, by --model, --extra-body or another option"),
}
_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?(/[^\s?#]*)?")


@dataclass(frozen=True)
class Server:
    base_url: str
    api_key: str | None = field(repr=False)
    # Those in the request's body.
    secrets: frozenset[str] = field(repr=False)

    def __post_init__(self) -> None:
        if not _URL.fullmatch(self.base_url):
            raise QuintainError(
                "Give the server's address as --base-url, such as http://localhost:8000/v1, with no password or query. "
                "A key goes in OPENAI_API_KEY."
            )
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            raise QuintainError("The API key has a space or another odd character. Check OPENAI_API_KEY.")

    def message_in(self, error: BaseException) -> str:
        """Returns the server's own words, less any secret that it quotes, or else why there was no reply."""
        body = getattr(error, "body", None)
        while body is None and error.__cause__:  # the client calls even a refused connection a timeout
            error = error.__cause__
        said = replies.error_message(body or str(error) or repr(error))
        said = said.replace(self.api_key, "<key>") if self.api_key else said
        return private.scrub(said[:5000], self.secrets)[:500].rstrip(".")

    def explain(self, error: BaseException) -> str:
        status, said = getattr(error, "status_code", None), self.message_in(error)
        if status is not None:
            problem, fix = f"The server answered {status}", _FIXES.get(status, "Check the server")
            if is_out_of_quota(error):
                fix = "Add credit to the account or raise its quota"
            elif status == 404 and "model" in said.lower():
                fix = "Check --model"
        elif isinstance(error, openai.APIConnectionError):
            problem, fix = f"The request to {self.base_url} failed", "Check the server and --base-url"
        else:
            is_api = isinstance(getattr(error, "body", None), dict)
            problem, fix = "The reply is no chat completion", "Check the server" if is_api else "Check --base-url"
        return f"{problem}: {said}. {fix}, and run this again. Finished answers are kept."


def _close(client: openai.AsyncOpenAI, loop: asyncio.AbstractEventLoop) -> None:
    concurrent.futures.wait([asyncio.run_coroutine_threadsafe(client.close(), loop)], timeout=0.2)


class Asker:
    def __init__(self, server: Server, prompt: Prompt, answers: Answers, system: str | None, request: Request) -> None:
        self._server, self._prompt, self._answers = server, prompt, answers
        # As the server last took it.
        self._request = request
        self._opening = [{"role": "system", "content": system}] if system else []
        # The rejections that have proved to be about a row, and the latest check of the server.
        self._about_rows: set[str] = set()
        self._check: asyncio.Future[bool] | None = None
        # Retries and timeouts are the UDF's. The client insists on a key, which a local server ignores.
        # aiohttp takes less CPU for each request than the client's default does.
        self._client = openai.AsyncOpenAI(
            base_url=server.base_url,
            api_key=server.api_key or "none",
            max_retries=0,
            timeout=None,
            http_client=openai.DefaultAioHttpClient(),
        )
        weakref.finalize(self, _close, self._client, asyncio.get_running_loop())

    async def __call__(self, *values: Any) -> tuple[Any]:
        return (self._answer(*await self._reply(values)),)

    def _answer(self, reply: dict[str, Any], request: Request) -> Any:
        return self._answers.parse(replies.answer_text(reply), request.wraps_answer)

    async def _reply(self, values: Sequence[Any]) -> tuple[dict[str, Any], Request]:
        """Asks about one row. Returns the reply, and the request in the form in which the server took it."""
        messages = [*self._opening, {"role": "user", "content": self._prompt.fill(values)}]
        first = request = self._request
        while True:
            try:
                reply: Any = await self._client.post("/chat/completions", body=request.body(messages), cast_to=object)
                break
            except openai.APIStatusError as error:
                request = self._adapted(request, error)
        replies.require_completion(reply)
        # A change is kept only once it has helped, since a complaint may merely quote a row's text.
        if request is not first and self._request is first:
            if request.temperature != first.temperature:
                say(f"Note: {request.model} refuses a temperature of 0, so it samples at its own.")
            self._request = request
        return reply, request

    def _adapted(self, request: Request, error: openai.APIStatusError) -> Request:
        """Returns a request that the server may take in place of one that it refused, or else raises the error."""
        said, is_rejected = self._server.message_in(error), error.status_code in _REJECTED
        if _ABOUT_THE_ROW.search(f"{said} {error.code}") if is_rejected else _TOO_LARGE.search(said):
            raise QuintainError(f"The server refused this row: {said}") from None
        adapted = request.after_refusal(f"{said} {error.param}") if is_rejected else None
        if adapted is None:
            raise error
        return adapted

    async def after_last_try(self, error: Exception) -> tuple[Any]:
        """Blames the row if the server takes the same request about a harmless text. Any other error stops the run."""
        status, said = getattr(error, "status_code", None), self._server.message_in(error)
        if status in (*_BUSY, 401, 402, 404):
            raise error
        is_rejected = status in _REJECTED
        if not (is_rejected and said in self._about_rows):
            if self._check is None or self._check.done():
                self._check = asyncio.ensure_future(self._takes_harmless_text())
            if not await asyncio.shield(self._check):  # other rows may be waiting for it too
                raise error
        if is_rejected:
            self._about_rows.add(said)
            raise QuintainError(f"The server refused this row: {said}")
        raise QuintainError(f"The server failed on this row{f', with status {status}' if status else ''}: {said}")

    async def _takes_harmless_text(self) -> bool:
        try:
            await self._reply(["Hello."[: self._prompt.max_chars]] * len(self._prompt.columns))
        except (openai.APIError, replies.NoCompletion, QuintainError, ValueError):
            return False
        return True


class TrialAsker(Asker):
    """For a sample. Besides each answer, it gives the reason for a null, and the tokens that the call took."""

    async def __call__(self, *values: Any) -> tuple[Any]:
        answer, problem, usage = None, None, dict[str, int]()
        try:
            reply, request = await self._reply(values)
            usage = reply.get("usage") or {}
            answer = self._answer(reply, request)
        except QuintainError as error:
            problem = str(error)
        tokens = {"prompt_tokens": usage.get("prompt_tokens"), "answer_tokens": usage.get("completion_tokens")}
        return ({"answer": answer, "problem": problem, **tokens},)

    async def after_last_try(self, error: Exception) -> tuple[Any]:
        try:
            return await super().after_last_try(error)
        except QuintainError as problem:
            return ({"answer": None, "problem": str(problem), "prompt_tokens": None, "answer_tokens": None},)
