"""The replay stage that a trace is in, and whose tokens the rows in it are."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrefit.routing import journal, packing
from jaxrefit.routing.journal import r3_trace_enabled
from jaxrefit.routing.trace_payloads import check_name, checked_keys

Owners = tuple[list[str], np.ndarray]  # The keys, and the identity (N, 3) of N rows.


@dataclasses.dataclass
class Stage:
    name: str
    step: int
    file: journal.Journal
    microbatches: int = 0
    identity: np.ndarray | None = None  # Of the latest context-parallel call.
    owners: dict[int, Owners | None] = dataclasses.field(default_factory=dict)  # By layer.

    def write(self, event: str, fields: dict[str, Any]) -> None:
        self.file.write(event, self.step, fields | {"stage": self.name})

    def find_owners(self, rows: int, keys: Any, identity: Any) -> Owners | None:
        """Whose tokens ``rows`` rows are, or None if that cannot be told."""
        fetched = self.file.latest_fetch.get(journal.FETCH_STAGE_OF.get(self.name, self.name))
        identity = self.identity if identity is None else packing.checked_identity(identity)
        keys = None if keys is None else checked_keys(keys)
        if fetched is not None:
            keys = fetched.keys if keys is None else keys
            if identity is None:
                identity = packing.token_identity(_masks_of(keys, fetched))
        if keys is None or identity is None or identity.size != 3 * rows:
            return None
        identity = identity.reshape(rows, 3)
        return None if (identity[identity[:, 2] != 0, 0] >= len(keys)).any() else (keys, identity)


def _masks_of(keys: list[str], fetched: journal.Fetched) -> np.ndarray:
    """A microbatch or a shuffle finds its masks by key. Other keys rename the whole fetch."""
    rows = {key: row for row, key in enumerate(fetched.keys)}
    if keys != fetched.keys and rows.keys() >= set(keys):
        return fetched.mask[[rows[key] for key in keys]]
    checked_keys(keys, len(fetched.keys))
    return fetched.mask


_STAGE: contextvars.ContextVar[Stage | None] = contextvars.ContextVar("stage", default=None)


def traced_stage() -> Stage | None:
    return _STAGE.get() if r3_trace_enabled() else None


@contextlib.contextmanager
def r3_trace_stage(stage: str) -> Iterator[None]:
    """Marks a block as one step of ``"prev-logprob"`` or ``"train"``, in this thread or task."""
    entered = None
    if r3_trace_enabled():
        file = journal.current_journal()
        step = file.next_step(f"replay {check_name('stage', stage)}")
        entered = None if step is None else Stage(stage, step, file)
    token = _STAGE.set(entered)
    try:
        yield
    finally:
        _STAGE.reset(token)


def maybe_r3_trace_stage(stage: str, *, enabled: bool) -> contextlib.AbstractContextManager[None]:
    """``r3_trace_stage``, or a no-op if ``enabled`` is false or tracing is off."""
    return r3_trace_stage(stage) if enabled and r3_trace_enabled() else contextlib.nullcontext()
