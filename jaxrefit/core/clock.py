"""Timing the stages of a publish or a pull."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

# Marks a stretch of time in a profiler, under a name.
Span = Callable[[str], AbstractContextManager[object]]


class Clock:
    """Adds up the seconds of each stage of a call, and names it ``jaxrefit.<call>.<stage>``."""

    def __init__(self, call: str, span: Span = contextlib.nullcontext) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._call = call
        self._span = span
        self._started = time.perf_counter()

    @property
    def elapsed(self) -> float:
        """The seconds since the call began."""
        return time.perf_counter() - self._started

    @contextlib.contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """A stage may be entered several times, but not within another."""
        started = time.perf_counter()
        with self._span(f"jaxrefit.{self._call}.{stage}"):
            yield
        self.seconds[stage] += time.perf_counter() - started
