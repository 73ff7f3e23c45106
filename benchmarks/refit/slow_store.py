"""An S3 server on loopback, behind one link of a set speed that all requests share."""

import contextlib
import logging
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

BUCKET = "refit"


@contextlib.contextmanager
def slow_store() -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields storage options, and a ``value`` to set to the link's bytes a second."""
    context = multiprocessing.get_context("spawn")
    link, (here, there) = context.Value("d", float("inf")), context.Pipe()
    server = context.Process(target=_serve, args=[link, there], daemon=True)
    server.start()
    there.close()
    try:
        options = {
            "endpoint": f"http://127.0.0.1:{here.recv()}",
            "region": "us-east-1",
            "aws_access_key_id": "dummy",
            "aws_secret_access_key": "dummy-secret",
            "client_options": {"allow_http": True, "timeout": "10 min"},
        }
        yield options, link
    finally:
        server.kill()
        server.join()


def _serve(link: Any, pipe: Any) -> None:
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app, busy = create_backend_app("s3"), threading.Lock()
    app.test_client().put(f"/{BUCKET}")

    def throttled(request: dict[str, Any], respond: Callable[..., Any]) -> list[bytes]:
        body = b"".join(app(request, respond))
        with busy:
            time.sleep((int(request.get("CONTENT_LENGTH") or 0) + len(body)) / link.value)
        return [body]

    server = make_server("127.0.0.1", 0, throttled, threaded=True)
    pipe.send(server.server_port)
    server.serve_forever()
