"""What `benchmarks.vllm_mesh` adds to a vLLM server, as `--middleware`."""

import json
import time

REPLIED_AT = "/replied_at"


class ReplyClock:
    """It tells, at REPLIED_AT, when the server began its latest reply to a completion."""

    def __init__(self, app) -> None:
        self._app = app
        self._replied_at = 0.0

    async def __call__(self, scope, receive, send) -> None:
        async def timed(message) -> None:
            if message["type"] == "http.response.start":
                self._replied_at = time.perf_counter()  # one clock for all processes
            await send(message)

        if scope.get("path") == REPLIED_AT:
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": json.dumps(self._replied_at).encode()})
        else:
            await self._app(scope, receive, timed if scope.get("path") == "/v1/completions" else send)
