"""The trace's settings, its counters and this process's file."""

import collections
import dataclasses
import json
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrefit.core.errors import InputError, StoreError

VERSION = 1

ROLLOUT = "rollout_payload_sample"
FETCH = "tq_fetch_sample"
CONTEXT_PARALLEL = "cp_routed_experts"
ASSIGNMENT = "router_replay_assignment"
ACTION = "router_replay_action"
VERIFY = "router_replay_forward_verify"

FORWARD, BACKWARD = "replay_forward", "replay_backward"
FETCH_STAGE_OF = {"prev-logprob": "prev_lp", "train": "train"}

_DEFAULT_COUNTS = {"R3_TRACE_STEPS": 1, "R3_TRACE_SAMPLES": 2, "R3_TRACE_MICROBATCHES": 2}
_LOCK = threading.Lock()


def r3_trace_enabled() -> bool:
    """Whether ``JAXREFIT_R3_TRACE``, or else ``NRL_R3_TRACE``, is on."""
    return _is_on("R3_TRACE")


def r3_trace_verify_forward_enabled() -> bool:
    """Whether tracing is on, and ``JAXREFIT_R3_TRACE_VERIFY_FORWARD`` or its ``NRL_`` twin too."""
    return r3_trace_enabled() and _is_on("R3_TRACE_VERIFY_FORWARD")


def limit(name: str) -> int:
    variable = _variable(name)
    try:
        return max(int(os.environ.get(variable, _DEFAULT_COUNTS[name])), 0)
    except ValueError:
        found = os.environ[variable]
        raise InputError(f"{variable}: expected an integer, found {found!r}.") from None


def _is_on(name: str) -> bool:
    return os.environ.get(_variable(name), "").strip().lower() in ("1", "true", "yes", "on")


def _variable(name: str) -> str:
    return f"JAXREFIT_{name}" if f"JAXREFIT_{name}" in os.environ else f"NRL_{name}"


class Fetched(NamedTuple):
    keys: list[str]
    mask: np.ndarray  # (B, S)


@dataclasses.dataclass
class Journal:
    """One file of a trace. A new process or a new directory starts a new one, at step 1."""

    path: Path
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    latest_fetch: dict[str, Fetched | None] = dataclasses.field(default_factory=dict)

    def next_step(self, counter: str) -> int | None:
        """Counts a call, and returns its ``trace_step`` if it is one of those to trace."""
        steps = limit("R3_TRACE_STEPS")
        with _LOCK:
            self.calls[counter] += 1
            return self.calls[counter] if self.calls[counter] <= steps else None

    def write(self, event: str, step: int, fields: dict[str, Any]) -> None:
        record = fields | {
            "event": event,
            "trace_step": step,
            "time": time.time(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "rank": jax.process_index(),
            "world_size": jax.process_count(),
            "version": VERSION,
        }
        line = json.dumps(record, sort_keys=True) + "\n"
        try:
            with _LOCK:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with self.path.open("ab") as file:
                    file.write(line.encode())
        except OSError as error:
            raise StoreError(
                f"{self.path}: cannot write the routing trace: {error.strerror}. "
                "Set JAXREFIT_R3_TRACE_DIR to a directory that has room and can be written."
            ) from error


_JOURNALS: dict[Path, Journal] = {}


def current_journal() -> Journal:
    directory = Path(os.environ.get(_variable("R3_TRACE_DIR")) or "logs/r3_trace").expanduser()
    host = socket.gethostname().split(".")[0]
    path = directory.absolute() / f"r3_trace_{host}_pid{os.getpid()}.jsonl"
    return _JOURNALS.setdefault(path, Journal(path))
