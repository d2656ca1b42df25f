"""The UDF that asks an OpenAI-compatible server, and tells a row's fault from the server's."""

import asyncio
import concurrent.futures
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import openai

from quintain.columns.ask.answers import Answers
from quintain.columns.ask.prompt import Prompt
from quintain.errors import QuintainError

_ABOUT_THE_ROW = re.compile(r"context[ _](length|size|window)|content[ _](filter|policy|management)", re.IGNORECASE)
_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?(/[^\s?#]*)?")


@dataclass(frozen=True)
class Server:
    base_url: str
    api_key: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if not _URL.fullmatch(self.base_url):
            raise QuintainError(
                "Give the server's address as --base-url, such as http://localhost:8000/v1, with no password or query. "
                "A key goes in OPENAI_API_KEY."
            )
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            raise QuintainError("The API key has a space or another odd character. Check OPENAI_API_KEY.")

    def without_key(self, text: str) -> str:
        """A server may quote the key in its reply."""
        return text.replace(self.api_key, "<key>") if self.api_key else text

    def explain(self, error: BaseException) -> str:
        status = getattr(error, "status_code", None)
        fixes: dict[Any, str] = {401: "Set OPENAI_API_KEY", 403: "Check OPENAI_API_KEY", 429: "Lower --rate-limit"}
        fix = fixes.get(status, "Check --base-url and --model" if status in (None, 400, 404) else "Check the server")
        while status is None and error.__cause__:  # the client calls even a refused connection a timeout
            error = error.__cause__
        said = self.without_key(" ".join((str(error) or repr(error)).split()))[:500].rstrip(".")
        return f"The request to {self.base_url} failed: {said}. {fix}, and run this again. Finished answers are kept."


def _close(client: openai.AsyncOpenAI, loop: asyncio.AbstractEventLoop) -> None:
    concurrent.futures.wait([asyncio.run_coroutine_threadsafe(client.close(), loop)], timeout=0.2)


class Asker:
    def __init__(
        self, server: Server, prompt: Prompt, answers: Answers, system: str | None, options: dict[str, Any]
    ) -> None:
        self._server, self._prompt, self._answers, self._options = server, prompt, answers, options | answers.request
        self._opening = [{"role": "system", "content": system}] if system else []
        self._takes_requests = False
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
        return (self._answer(await self._reply(values)),)

    async def _post(self, values: Sequence[Any]) -> Any:
        messages = [*self._opening, {"role": "user", "content": self._prompt.fill(values)}]
        return await self._client.post(
            "/chat/completions", body={"messages": messages, **self._options}, cast_to=object
        )

    async def _reply(self, values: Sequence[Any]) -> Any:
        try:
            return await self._post(values)
        except openai.APIStatusError as error:
            if error.status_code not in (400, 413, 422):
                raise
            said = self._server.without_key(str(error))[:300]
        # It is the row's fault only if the server takes the same request about a harmless text.
        if not (self._takes_requests or _ABOUT_THE_ROW.search(said)):
            await self._post(["Hello."[: self._prompt.max_chars]] * len(values))
            self._takes_requests = True
        raise QuintainError(f"The server refused this row: {said}")

    def _answer(self, reply: Any) -> Any:
        if not isinstance(reply, dict) or not reply.get("choices"):
            raise ValueError(f"the reply is no chat completion: {reply!s:.200}")
        message, reason = reply["choices"][0]["message"], reply["choices"][0].get("finish_reason")
        if (refusal := message.get("refusal")) or reason == "content_filter":
            raise QuintainError(f"The model refused: {(refusal or 'a content filter stopped it')[:200]!r}")
        if reason == "length":
            raise QuintainError("The answer was cut off. Raise --max-tokens, or lower --max-chars.")
        return self._answers.parse(message.get("content") or "")


class TrialAsker(Asker):
    """For a sample. Besides each answer, it gives the reason for a null, and the tokens that the call took."""

    async def __call__(self, *values: Any) -> Any:
        answer, problem, reply = None, None, {}
        try:
            answer = self._answer(reply := await self._reply(values))
        except QuintainError as error:
            problem = str(error)
        usage = reply.get("usage") or {}
        tokens = {"prompt_tokens": usage.get("prompt_tokens"), "answer_tokens": usage.get("completion_tokens")}
        return ({"answer": answer, "problem": problem, **tokens},)
