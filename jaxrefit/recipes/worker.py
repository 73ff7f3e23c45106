"""The main program of a trainer or rollout process. `processes.py` starts it.

Requests arrive on standard input and replies leave on an inherited pipe, one JSON value a line.
The first request builds the `Trainer` or `Rollout`, and each later one calls a method of it.
"""

import contextlib
import json
import os
import queue
import sys
import threading
import traceback
from typing import Any, NoReturn

import jaxrefit as jr

_REMOVE = "import shutil, sys; shutil.rmtree(sys.argv[1], ignore_errors=True); sys.exit(1)"


def serve(role: str, reply_fd: int, scratch: str) -> NoReturn:
    requests: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def listen() -> None:
        # On its own thread, to notice the driver's death in the middle of a long compilation.
        with contextlib.suppress(ValueError):  # A last line that was cut short.
            for line in sys.stdin:
                requests.put(json.loads(line))
        _abandon(role, scratch)

    def reply(**message: Any) -> None:
        try:
            print(json.dumps(message), file=replies, flush=True)
        except BrokenPipeError:
            _abandon(role, scratch)

    replies = os.fdopen(reply_fd, "w")
    threading.Thread(target=listen, daemon=True).start()
    try:
        from .sides import build  # Only now: it takes seconds, in which the driver may die.

        side = build(role, **requests.get()["arguments"])
        reply(result=None)
        while True:
            request = requests.get()
            reply(result=getattr(side, request["method"])(**request["arguments"]))
    except jr.RefitError as error:
        reply(error=str(error))
    except Exception as error:
        traceback.print_exc()
        reply(error=f"{type(error).__name__}: {error}")
    os._exit(1)  # The interpreter cannot shut down cleanly while a thread reads standard input.


def _abandon(role: str, scratch: str) -> NoReturn:
    """Does the clean-up of a driver that was killed before it could."""
    with contextlib.suppress(OSError):
        print(
            f"jaxrefit: the {role} process stops: its driver is gone", file=sys.stderr, flush=True
        )
    # Replacing the program first ends its other threads, which may still be writing there.
    os.execv(sys.executable, [sys.executable, "-I", "-c", _REMOVE, scratch])


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), sys.argv[3])
