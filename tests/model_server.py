"""An OpenAI-compatible server on loopback, whose delays and replies a test or a benchmark chooses."""

import asyncio
import threading
import time

from aiohttp import web


def completion(content, finish_reason="stop", refusal=None, **fields):
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content, "refusal": refusal, **fields},
    }
    return web.json_response(
        {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 12}}
    )


def error(status, message="no", code=None, **headers):
    return web.json_response({"error": {"message": message, "code": code}}, status=status, headers=headers)


class ModelServer:
    """`reply` takes a prompt and the request's number, and gives a text or a response. By default, the prompt."""

    def __init__(self, seconds=0.0):
        self.seconds, self.reply = seconds, lambda prompt, number: prompt
        # Takes a request's body, and gives the message of a 400 if the server does not allow one of its fields.
        self.objection = lambda body: None
        # Each request's body, with its `prompt`, `time` and `key`; the prompts that were answered, each with the time.
        self.requests, self.answered = [], []
        self.most_at_once = self._at_once = 0

    async def _handle(self, request):
        body = await request.json()
        prompt = body["messages"][-1]["content"]
        self.requests.append(
            body | {"prompt": prompt, "time": time.time(), "key": request.headers.get("Authorization")}
        )
        if objection := self.objection(body):
            return error(400, objection)
        number, self._at_once = len(self.requests), self._at_once + 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            await asyncio.sleep(self.seconds(prompt) if callable(self.seconds) else self.seconds)
        finally:
            self._at_once -= 1
        reply = completion(reply) if isinstance(reply := self.reply(prompt, number), str) else reply
        self.answered += [(prompt, time.time())] * (reply.status == 200)
        return reply

    def take(self):
        """Returns the prompts since the last call."""
        prompts, self.requests = [each["prompt"] for each in self.requests], []
        return prompts

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def __enter__(self):
        self._loop, app = asyncio.new_event_loop(), web.Application(client_max_size=10**8)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        app.router.add_post("/v1/chat/completions", self._handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1, handler_cancellation=True)
        self._run(self._runner.setup())
        self._run(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"
        return self

    def __exit__(self, *_):
        self._run(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
