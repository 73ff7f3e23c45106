"""The main program of a trainer or rollout process. `processes.py` starts it.

Requests arrive on standard input and replies leave on an inherited pipe, one JSON value a line.
The first request builds the `Trainer` or `Rollout`, and each later one calls a method of it.
"""

import contextlib
import json
import os
import queue
import shutil
import sys
import threading
import traceback
from typing import Any, NoReturn

import jax
from jax.sharding import AxisType, Mesh

import jaxrefit as jr

from .config import Process, RunConfig
from .rollout import Rollout
from .trainer import Trainer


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
        side = _build(role, **requests.get()["arguments"])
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
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _build(role: str, config: dict[str, Any], store: str) -> Trainer | Rollout:
    settings = RunConfig.model_validate(config)
    mesh = _make_mesh(role, getattr(settings, role))
    return (Trainer if role == "trainer" else Rollout)(settings, mesh, store)


def _make_mesh(role: str, process: Process) -> Mesh:
    count, platform = process.device_count, process.platform
    jax.config.update("jax_platforms", "cpu" if platform == "cpu" else f"{platform},cpu")
    if platform == "cpu":
        jax.config.update("jax_num_cpu_devices", count)
    try:
        devices = jax.devices(platform)
    except RuntimeError as error:
        raise jr.RefitError(
            f"{role}.platform: JAX cannot start {platform} ({error}). Install JAX for it, or "
            f"set the platform to cpu, which simulates the devices."
        ) from error
    if len(devices) < count:
        raise jr.RefitError(
            f"{role}.mesh: expected {count} {platform} devices, found {len(devices)}. "
            f"Shrink the mesh, or make more devices visible in {role}.env."
        )
    axis_type = AxisType.Explicit if process.axis_type == "explicit" else AxisType.Auto
    names, sizes = zip(*process.mesh.items(), strict=True)
    return jax.make_mesh(sizes, names, (axis_type,) * len(names), devices=devices[:count])


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), sys.argv[3])
