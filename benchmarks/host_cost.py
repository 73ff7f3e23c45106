"""The host's CPU time for each change on the accelerators' path, and how much of it needs the GIL.

Eight simulated devices hold some leaves of an 8B decoder. The trainer splits rows and the server
columns. XLA's own threads stand for the devices, so their time is left out. A ``HostSubscriber``
follows the same store.

Thread clocks run around the calls that release the GIL: the compiled loops, zstd, and the reads,
writes and checksums of files. All other time counts as needing it, JAX's dispatch and transfers
included, so that figure is an upper bound.

Each batch has a fixed cost, and a larger model has larger batches. So there are two cases: one
batch of each of the 8B decoder's shapes, as large as it is there, and a model of two layers.
"""

import argparse
import contextlib
import functools
import json
import os
import platform
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import TypeVar
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
import zstandard

import jaxrefit as jr
from benchmarks import decoders
from benchmarks.decoders import DECODERS, Shapes
from jaxrefit.arrays import tree
from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.store.directory import DirectoryBackend
from jaxrefit.wire import container, tiles, zstd
from jaxrefit.wire.loops import compiling

FIGURES = Path(__file__).parents[1] / "docs" / "benchmarks" / "host_cost.json"

RELEASED = ("loops", "zstd", "files")
_XXHASH_KEEPS_THE_GIL_UP_TO = 2**16

T = TypeVar("T")
Times = dict[str, float]


def device_seconds() -> Counter[str]:
    """The CPU time so far of each thread that Python did not start. Only Linux gives it.

    A store in a directory has no such threads, so they are all XLA's.
    """
    own = {str(thread.native_id) for thread in threading.enumerate()}
    seconds: Counter[str] = Counter()
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            if thread.name not in own:
                seconds[thread.name] = int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


class Released:
    """Adds up the CPU time that any thread spends in calls that release the GIL, by their kind."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, float]] = []
        # A garbage collection during one trial would be taken for a large cost of every call.
        self._overhead = statistics.median(self._time_the_clocks() for _ in range(21))

    def _time_the_clocks(self) -> float:
        """What timing a call adds outside its own clocks. That is no part of the product's time."""
        nothing = self.timed("loops", int)
        started = time.thread_time()
        for _ in range(500):
            nothing()
        elapsed = time.thread_time() - started
        inside = sum(seconds for _, seconds in self._calls)
        self._calls.clear()
        return (elapsed - inside) / 500

    def timed(self, kind: str, function: Callable[..., T]) -> Callable[..., T]:
        def call(*arguments: object, **options: object) -> T:
            started = time.thread_time()
            result = function(*arguments, **options)
            self._calls.append((kind, time.thread_time() - started))
            return result

        return call

    def take(self) -> Times:
        """The seconds since the last call."""
        seconds = dict.fromkeys(RELEASED, 0.0)
        seconds["clocks"] = len(self._calls) * self._overhead
        while self._calls:
            kind, elapsed = self._calls.pop()
            seconds[kind] += elapsed
        return seconds

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """It must begin before any loop has been compiled."""
        compile_loop = compiling._compile
        contexts = zstd._contexts

        def compressobj(size: int) -> SimpleNamespace:
            stream = contexts.compressor.compressobj(size=size)
            compress = self.timed("zstd", stream.compress)
            return SimpleNamespace(compress=compress, flush=self.timed("zstd", stream.flush))

        timed_decompress = self.timed("zstd", zstandard.ZstdDecompressor.decompress)

        def decompress(frame: memoryview, allow_extra_data: bool) -> bytes:
            return timed_decompress(contexts.decompressor, frame, allow_extra_data=allow_extra_data)

        timed_compress = self.timed("zstd", zstandard.ZstdCompressor.compress)

        def compress_text(text: bytes) -> bytes:
            return timed_compress(contexts.text_compressor, text)

        timed_checksum = self.timed("files", xxhash.xxh3_64_hexdigest)

        def checksum(data: bytes) -> str:
            is_released = len(data) > _XXHASH_KEEPS_THE_GIL_UP_TO
            return timed_checksum(data) if is_released else xxhash.xxh3_64_hexdigest(data)

        timed_contexts = SimpleNamespace(
            compressor=SimpleNamespace(compressobj=compressobj),
            text_compressor=SimpleNamespace(compress=compress_text),
            decompressor=SimpleNamespace(decompress=decompress),
        )
        patches = [
            (compiling, "_compile", lambda *x: self.timed("loops", compile_loop(*x))),
            (zstd, "_contexts", timed_contexts),
            (DirectoryBackend, "create", self.timed("files", DirectoryBackend.create)),
            (DirectoryBackend, "read", self.timed("files", DirectoryBackend.read)),
            (container, "_checksum_of", self.timed("files", container._checksum_of)),
            (tiles, "xxhash", SimpleNamespace(xxh3_64_hexdigest=checksum)),
            (os, "pread", self.timed("files", os.pread)),
        ]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            yield


def cpu_times(released: Released, call: Callable[..., T], *arguments: object) -> tuple[Times, T]:
    """The seconds of CPU that a call takes on all the host's threads, and what they went to."""
    devices = device_seconds()
    released.take()
    started = time.process_time()
    result = call(*arguments)
    host = time.process_time() - started - (device_seconds() - devices).total()
    times = released.take()
    host -= times.pop("clocks")
    return {"host": host, **times, "gil": host - sum(times.values())}, result


def measure(
    shapes: Shapes, density: float, repeats: int, url: str, released: Released
) -> dict[str, Times]:
    """For each side, the median nanoseconds for each change. One runs at a time, to save memory."""
    versions = range(1, repeats + 1)
    samples: dict[str, list[Times]] = {"publish": [], "pull": [], "HostSubscriber.pull": []}
    changes = []
    weights = decoders.random_weights(shapes)
    with jr.Publisher(url, anchor_every=None) as publisher:
        publisher.warm_up(weights)
        publisher.publish(weights)
        for version in versions:
            weights = jax.block_until_ready(decoders.step(weights, density, version))
            times, report = cpu_times(released, publisher.publish, weights)
            samples["publish"].append(times)
            changes.append(report.changed)
    digest = jr.digest(weights)
    del weights

    served = decoders.abstract_weights(shapes, 1)
    with jr.Subscriber(url) as subscriber:
        subscriber.warm_up(served)
        served = subscriber.pull(served, version=0)
        for version in versions:
            pull = functools.partial(subscriber.pull, version=version, donate=True)
            times, served = cpu_times(released, pull, served)
            samples["pull"].append(times)
    if jr.digest(served) != digest:
        raise SystemExit("The server's weights differ from the trainer's.")
    del served

    with jr.HostSubscriber(url) as host:
        tensors = host.pull(0)
        for version in versions:
            times, tensors = cpu_times(released, host.pull, version)
            samples["HostSubscriber.pull"].append(times)
    if jr.digest(tensors) != digest:
        raise SystemExit("The HostSubscriber's weights differ from the trainer's.")
    return {side: _summary(found, changes) for side, found in samples.items()}


def _summary(samples: list[Times], changes: list[int]) -> Times:
    summary = {}
    for name in samples[0]:
        each = [1e9 * times[name] / count for times, count in zip(samples, changes, strict=True)]
        summary[name] = round(statistics.median(each), 2)
    return summary


@contextlib.contextmanager
def batches_of_8b() -> Iterator[Shapes]:
    """A fifth of the 8B decoder, which a refit batches as it would the whole of it."""
    shapes, bf16 = DECODERS["8B"].shapes(), np.dtype(jnp.bfloat16)
    names, specs = list(shapes), [ShardedSpec(shape, bf16) for shape in shapes.values()]
    batches = {batch.spec.shape: batch.pick(names) for batch in tree.make_batches(specs)}
    kinds = [shapes[name] for name in ("gate_0", "query_0", "key_0")]
    with mock.patch.object(tree, "scratch_bytes", return_value=tree.scratch_bytes(specs)):
        yield {name: shape for shape in kinds for name in batches[shape]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--density", type=float, default=0.01)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--output", type=Path, default=FIGURES)
    arguments = parser.parse_args()
    os.environ["JAXREFIT_KERNELS"] = "accelerator"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)

    released = Released()

    def run(case: str, shapes: Shapes) -> dict[str, Times]:
        with tempfile.TemporaryDirectory() as url:
            sides = measure(shapes, arguments.density, arguments.repeats, url, released)
        for side, times in sides.items():
            columns = ", ".join(f"{name} {x:.1f} ns" for name, x in times.items())
            print(f"{case}, {side}: {columns}")
        return sides

    with released.watching():
        with batches_of_8b() as shapes:
            large = run("8B batches", shapes)
        small = run("2 layers", DECODERS["8B"]._replace(layers=2, vocabulary=0).shapes())
    figures = {
        "machine": f"{platform.machine()}, {os.cpu_count()} cores, jax {jax.__version__}",
        "density": arguments.density,
        "nanoseconds_per_change": large,
        "two_layers": small,
    }
    arguments.output.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
