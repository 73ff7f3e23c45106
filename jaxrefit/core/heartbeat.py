"""Work that is repeated in the background for as long as its owner lives."""

import contextlib
import threading
import weakref
from collections.abc import Callable

from jaxrefit.core.errors import RefitError


class Heartbeat:
    """Calls a method at intervals on a thread of its own, until it is stopped or its owner dies."""

    def __init__(self, method: Callable[[], None], seconds: float) -> None:
        self._stopped = threading.Event()
        arguments = (weakref.WeakMethod(method), seconds)
        threading.Thread(None, self._run, "jaxrefit-heartbeat", arguments, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, reference: Callable[[], Callable[[], None] | None], seconds: float) -> None:
        while not self._stopped.wait(seconds):
            method = reference()
            if method is None:
                return
            with contextlib.suppress(RefitError):  # Whatever it would have renewed expires.
                method()
            del method
