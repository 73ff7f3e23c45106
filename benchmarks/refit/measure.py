"""Measures one case. It needs a process of its own, to choose the devices and to start cold."""

import ctypes
import functools
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrefit as jr
from benchmarks.refit import peers
from benchmarks.refit.cases import Case
from benchmarks.refit.ends import Devices, Refit, dense_put, reader
from benchmarks.refit.peers import Snapshot

CODECS = ("fast", "compact")
HOST, FLOOR, DENSE_PUT = "NumPy host method", "reading both trees", "dense `jax.device_put`"
DENSE_XOR = "zstd of the dense XOR"
DENSE_FILE = "dense file"
APPLIED = ", applied"
_SECONDS_FOR_A_CHANGE = 12  # After three turns, no more begin once this has passed.

Call = Callable[[], int]


def measure(case: Case, repeats: int) -> dict[str, Any] | None:
    """None if the machine has too few devices."""
    jax.config.update("jax_num_cpu_devices", case.devices)
    if jax.device_count() < case.devices:
        return None
    devices, result = Devices(case.devices), {"changes": {}, "cold": {}}
    refits: dict[str, Refit] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if case.has_empty_cache:  # Numba reads this when it is imported, at the first publish.
            os.environ["NUMBA_CACHE_DIR"] = str(folder / "numba")
        for title, old, new in case.changes():
            print(f"{case.name}: {title}", file=sys.stderr)
            states = [devices.trainer(x, np.float32 if case.masters else None) for x in (old, new)]
            for codec in CODECS:
                if codec not in refits:
                    refits[codec] = Refit(folder / codec, codec, devices.server(old))
                    result["cold"][codec] = _cold(refits[codec], states)
            others = {HOST: functools.partial(peers.numpy_host, old, new), FLOOR: reader(*states)}
            if case.peers and not result["changes"]:
                others |= _peers(old, new, folder)
            if case.peers:
                others[DENSE_FILE] = functools.partial(peers.dense_file, new, folder / "dense")
                others[DENSE_PUT] = functools.partial(dense_put, states[1], devices.server(old))
            result["changes"][title] = _warm(refits, states, others, repeats)
            for refit in refits.values():
                refit.check(new)
            result["dense_bytes"] = refits["fast"].report.dense_bytes
            result["elements"], result["leaves"] = refits["fast"].report.total, len(old)
            if case.peers and "anchor" not in result:
                result["anchor"] = _anchors(folder, states[1], new, devices, min(repeats, 5))
            del old, new, states, others
    hardware = f"{case.devices} x {jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    return {"hardware": hardware, "jax": jax.__version__, **result}


def fill_cache() -> None:
    """Leaves the compiled loops for bfloat16 on disk, as any earlier run on this machine has."""
    jr.Subscriber("unused").warm_up(np.zeros(8, jax.numpy.bfloat16))


def timed(call: Call) -> tuple[float, int]:
    started = time.perf_counter()
    size = call()
    return time.perf_counter() - started, size


def _cold(refit: Refit, states: list[Any]) -> dict[str, float]:
    """Each side starts with no program compiled, as it would in a process of its own."""
    seconds = {}
    jax.clear_caches()
    seconds["anchor publish"] = timed(lambda: refit.publish(states[0]))[0]
    anchor = refit.report.version
    seconds["delta publish"] = timed(lambda: refit.publish(states[1]))[0]
    jax.clear_caches()
    seconds["anchor pull"] = timed(lambda: refit.pull(anchor))[0]
    seconds["delta pull"] = timed(refit.pull)[0]
    return seconds


def _anchors(
    folder: Path, state: Any, weights: Snapshot, devices: Devices, repeats: int
) -> dict[str, Any]:
    """A new publisher's first version and its pull, with the programs compiled already."""
    times = defaultdict(list)
    for _ in range(repeats):
        with tempfile.TemporaryDirectory(dir=folder) as url:
            refit = Refit(url, "fast", devices.server(weights))
            calls: dict[str, Call] = {
                "dense file": functools.partial(peers.dense_file, weights, Path(url) / "dense"),
                "publish": functools.partial(refit.publish, state),
                "pull": refit.pull,
            }
            for name, call in calls.items():
                times[name].append(timed(call)[0])
    with tempfile.TemporaryDirectory(dir=folder) as url:
        other = {name: -x for name, x in refit.server.items()}  # Only an anchor leads from these.
        refit = Refit(url, "fast", jax.block_until_ready(other))
        refit.publish(state)
        extra_memory = _extra_memory(refit.pull)
    refit.check(weights)
    seconds = {name: statistics.median(x) for name, x in times.items()}
    return {"seconds": seconds, "bytes": refit.report.anchor_bytes, "extra_memory": extra_memory}


def _peers(old: Snapshot, new: Snapshot, folder: Path) -> dict[str, Call]:
    return {
        "int32 index and value": lambda: peers.index_and_value(old, new),
        DENSE_XOR: lambda: peers.dense_xor(old, new),
        "NeMo RL's payload, from our tracker": functools.partial(peers.Tracker(old), new),
        HOST + APPLIED: peers.numpy_host_receiver(old, new),
        DENSE_XOR + APPLIED: peers.dense_xor_receiver(old, new),
        DENSE_FILE + APPLIED: peers.dense_file_receiver(new, folder / "received"),
    }


def _warm(
    refits: dict[str, Refit], states: list[Any], others: dict[str, Call], repeats: int
) -> dict[str, Any]:
    """The publishers go back and forth between the two states, so each call carries one step."""

    def steps(state: Any) -> dict[str, Call]:
        return {
            f"{codec} {side}": call
            for codec, refit in refits.items()
            for side, call in [
                ("publish", functools.partial(refit.publish, state)),
                ("pull", refit.pull),
            ]
        }

    for call in [*steps(states[0]).values(), *others.values()]:
        call()
    times, sizes, started = defaultdict(list), {}, time.perf_counter()
    for turn in range(1, repeats + 1):  # In turn, so that noise on the machine hits them all.
        for name, call in (others | steps(states[turn % 2])).items():
            seconds, size = timed(call)
            times[name].append(seconds)
            sizes.setdefault(name, size)
        if turn >= 3 and turn % 2 and time.perf_counter() - started > _SECONDS_FOR_A_CHANGE:
            break
    peaks = defaultdict(list)
    for state in states[1 - turn % 2 :]:
        for name, call in steps(state).items():
            peaks[name].append(_extra_memory(call))
    methods = {
        name: {
            "bytes": sizes[name],
            "seconds": statistics.median(seconds),
            "extra_memory": max(peaks[name]) if any(peaks[name]) else None,
        }
        for name, seconds in times.items()
    }
    return {"changed": refits["fast"].report.changed, "turns": turn, "methods": methods}


def _extra_memory(call: Call) -> int:
    """How far a call raises the process's resident memory at its peak, or 0 if that is unknown."""

    def status(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or freed memory would be reused and not counted.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    except OSError:
        call()
        return 0
    before = status("VmRSS:")
    call()
    return status("VmHWM:") - before
