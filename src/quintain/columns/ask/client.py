"""The UDF that asks an OpenAI-compatible server, and tells a row's fault from the server's."""

import asyncio
import concurrent.futures
import re
import weakref
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import openai

from quintain.columns.ask.answers import Answers
from quintain.columns.ask.prompt import Prompt
from quintain.errors import QuintainError

# A refused request is the row's fault if the reply says one of these. Otherwise all rows would fare the same.
_ABOUT_THE_ROW = re.compile(
    r"context[ _](length|size|window)|too (long|large|many tokens)|longer than|content[ _](filter|policy|management)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Server:
    base_url: str = field(repr=False)
    api_key: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if not re.match(r"https?://[^/]", self.base_url):
            raise QuintainError("Give the server's address as --base-url, such as http://localhost:8000/v1.")
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            raise QuintainError("The API key has a space or another odd character. Check OPENAI_API_KEY.")

    @property
    def address(self) -> str:
        """The URL without the parts that may be secret."""
        parts = urlsplit(self.base_url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def without_key(self, text: str) -> str:
        """A server may quote the key in its reply."""
        return text.replace(self.api_key, "<key>") if self.api_key else text

    def explain(self, error: BaseException) -> str:
        status = getattr(error, "status_code", None)
        fixes: dict[Any, str] = {401: "Set OPENAI_API_KEY", 403: "Check OPENAI_API_KEY", 429: "Lower --rate-limit"}
        fix = fixes.get(status, "Check --base-url and --model" if status in (None, 400, 404) else "Check the server")
        said = self.without_key(" ".join(str(error).split()))[:500].rstrip(".")
        return f"The request to {self.address} failed: {said}. {fix}, and run this again. Finished answers are kept."


def _close(client: openai.AsyncOpenAI, loop: asyncio.AbstractEventLoop) -> None:
    concurrent.futures.wait([asyncio.run_coroutine_threadsafe(client.close(), loop)], timeout=0.2)


class Asker:
    def __init__(
        self, server: Server, prompt: Prompt, answers: Answers, system: str | None, options: dict[str, Any]
    ) -> None:
        self._server, self._prompt, self._answers, self._options = server, prompt, answers, options | answers.request
        self._opening = [{"role": "system", "content": system}] if system else []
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

    async def _reply(self, values: tuple[Any, ...]) -> Any:
        messages = [*self._opening, {"role": "user", "content": self._prompt.fill(values)}]
        try:
            return await self._client.post(
                "/chat/completions", body={"messages": messages, **self._options}, cast_to=object
            )
        except openai.APIStatusError as error:
            if error.status_code == 413 or (error.status_code in (400, 422) and _ABOUT_THE_ROW.search(str(error))):
                raise QuintainError(
                    f"The server refused this row: {self._server.without_key(str(error))[:300]}"
                ) from None
            raise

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
        return answer, problem, usage.get("prompt_tokens"), usage.get("completion_tokens")
