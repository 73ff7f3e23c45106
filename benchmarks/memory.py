"""``jr.estimate_memory`` beside the measured peak of a publisher and of a subscriber.

Each case runs in a process of its own, once to compile and once to be measured. A publisher writes
an anchor, deltas of 1% and a periodic anchor, and then restarts. A subscriber starts without
weights, and pulls each version. On CPU the devices' memory is the host's, so the two
estimates are added up, and compared with the rise in the process's peak resident memory.
"""

import argparse
import ctypes
import gc
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxrefit as jr
from benchmarks import decoders
from benchmarks.decoders import Decoder

DECODER = Decoder(layers=8, width=1536, hidden=4096, key_width=384, vocabulary=16000)
TOLERANCE = 0.15


class Case(NamedTuple):
    devices: int = 8
    is_scanned: bool = False
    has_masters: bool = False
    has_export: bool = False
    has_transform: bool = False
    donate: bool = True


CASES = {
    "1 device": Case(devices=1),
    "8 devices": Case(),
    "scanned": Case(is_scanned=True),
    "float32 masters, no donation": Case(has_masters=True, donate=False),
    "export and transform": Case(has_export=True, has_transform=True),
}


def transposed(weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: leaf.T for name, leaf in weights.items()}


def peak_of(work: Callable[[], None]) -> int:
    """How far some work raises the process's resident memory. Only Linux gives it."""

    def status(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status("VmRSS:")
    work()
    return status("VmHWM:") - before


def measure(case: Case) -> list[tuple[int, int]]:
    """The estimate and the peak, for the publisher and for the subscriber."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", case.devices)
    shapes = DECODER.shapes(scanned=case.is_scanned)
    states = [decoders.random_weights(shapes)]
    states.append(decoders.step(decoders.random_weights(shapes), 0.01, 1))
    states.append(decoders.step(decoders.random_weights(shapes), 0.01, 2))
    if case.has_masters:
        states = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), states)
    jax.block_until_ready(states)
    served = decoders.abstract_weights(shapes, 1)
    options: dict[str, Any] = {
        "dtype": "bfloat16",
        "export": transposed if case.has_export else None,
    }
    estimate = jr.estimate_memory(
        states[0], served, donate=case.donate, has_transform=case.has_transform, **options
    )

    def publish() -> None:
        with jr.Publisher(url, anchor_every=2, **options) as publisher:
            for state in (states[0], states[1], states[0]):
                publisher.publish(state)
        with jr.Publisher(url, **options) as publisher:  # A restart writes an anchor alone.
            publisher.publish(states[2])

    def pull() -> None:
        with jr.Subscriber(url, transform=transposed if case.has_transform else None) as subscriber:
            weights = served
            for version in (0, 1, 2, 3):
                weights = subscriber.pull(weights, version=version, donate=case.donate)

    for _ in range(2):
        with tempfile.TemporaryDirectory() as url:
            peaks = peak_of(publish), peak_of(pull)
    return [
        (case.devices * estimate.publisher_device + estimate.publisher_host, peaks[0]),
        (case.devices * estimate.subscriber_device + estimate.subscriber_host, peaks[1]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {list(CASES)}")
    # Otherwise glibc keeps freed batches resident, by an amount that differs from run to run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "262144"
    print("| case | publisher, MB: estimate / peak | subscriber, MB: estimate / peak |")
    print("|---|---|---|")
    errors = []
    for name in parser.parse_args().cases or CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pairs = pool.submit(measure, CASES[name]).result()
        errors += [estimate / peak - 1 for estimate, peak in pairs]
        cells = [f"{a / 1e6:.0f} / {b / 1e6:.0f} ({a / b - 1:+.0%})" for a, b in pairs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if max(map(abs, errors)) > TOLERANCE:
        raise SystemExit(f"An estimate is off by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
