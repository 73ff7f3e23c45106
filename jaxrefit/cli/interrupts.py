"""Ends the command on Ctrl-C, SIGTERM or SIGHUP, with one line and a status of 128 + the signal.

It exits from the handler unless there is something to clean up. An exception is less sure: the
import of an extension may turn it into a crash, and JAX's garbage collection hook swallows it.
"""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import NoReturn

_WORDS: dict[int, str] = {
    signal.SIGINT: "interrupted",
    signal.SIGTERM: "terminated",
    signal.SIGHUP: "hung up",
}
_CLEANUP_SECONDS = 10


def exit_on_signals() -> None:
    for number in _WORDS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, _exit)


@contextlib.contextmanager
def cleaning_up() -> Iterator[None]:
    """Lets the block unwind before a signal ends the command. Further signals do not disturb it."""
    ours = [number for number in _WORDS if signal.getsignal(number) is _exit]
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        if not received:
            received.append(number)
            signal.signal(signal.SIGALRM, lambda *_: _exit(number))
            signal.alarm(_CLEANUP_SECONDS)
            raise KeyboardInterrupt

    try:
        for number in ours:
            signal.signal(number, unwind)
        yield
    finally:
        if received:
            _exit(received[0])
        for number in ours:
            signal.signal(number, _exit)


def _exit(number: int, _: object = None) -> NoReturn:
    for other in _WORDS:
        signal.signal(other, lambda *_: None)  # With SIG_IGN, Python warns of one that is pending.
    with contextlib.suppress(OSError):  # The terminal may be gone.
        os.write(2, f"jaxrefit: {_WORDS[number]}\n".encode())
    os._exit(128 + number)
