"""Lets clients of ``vllm serve`` name an adapter without its version.

Start vLLM with ``--middleware jaxrefit.integrations.vllm.middleware.NewestAdapter``.
"""

import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

# Answers to `/v1/models` say in this header how long the oldest open request has been running.
OLDEST_REQUEST_HEADER = "x-jaxrefit-oldest-request-seconds"
VERSIONED_NAME = re.compile(r"(.+)@([0-9]+)")

Message = dict[str, Any]
Send = Callable[[Message], Awaitable[None]]


class NewestAdapter:
    """Makes ``name`` stand for the adapter ``name@version`` that was loaded last.

    A request keeps the adapter that it began with, and its answer's ``model`` has that adapter's
    full name. vLLM's own way, ``load_inplace``, changes the weights under running requests.
    """

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app
        self._started: dict[object, float] = {}  # Of the open requests, oldest first.

    async def __call__(self, scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        _point_names(scope["app"].state.openai_serving_models.lora_requests)
        request = object()
        self._started[request] = time.monotonic()

        async def send_with_age(message: Message) -> None:
            if message["type"] == "http.response.start":
                age = time.monotonic() - next(iter(self._started.values()))
                header = (OLDEST_REQUEST_HEADER.encode(), f"{age:.3f}".encode())
                message = message | {"headers": [*message["headers"], header]}
            await send(message)

        try:
            lists_models = scope["path"].endswith("/v1/models")
            await self._app(scope, receive, send_with_age if lists_models else send)
        finally:
            del self._started[request]


def _point_names(adapters: dict[str, Any]) -> None:
    """vLLM's table has the adapters in the order of their loading, so the last one wins."""
    for name, adapter in list(adapters.items()):
        match = VERSIONED_NAME.fullmatch(name)
        if match:
            adapters[match[1]] = adapter
