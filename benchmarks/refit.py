"""Bytes, time and memory of one refit, beside other methods in the same run.

The publisher goes back and forth between two snapshots, so every timed call carries one step.
"""

import argparse
import ctypes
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
import safetensors.numpy
from rich.console import Console
from rich.table import Table

import jaxrefit as jr
from benchmarks import peers
from benchmarks.peers import Snapshot
from benchmarks.snapshots import snapshot_pair

HOST = "NumPy host method"
PUBLISH, PULL = "jaxrefit publish", "jaxrefit pull (donating)"


class Refit:
    """A trainer sharded by rows, and a server sharded by columns, on the same devices."""

    def __init__(self, pair: list[Snapshot], folder: Path, options: argparse.Namespace) -> None:
        self._mesh = jax.make_mesh((options.devices,), ("x",))
        self._pair, self._turn = pair, 0
        dtype = np.float32 if options.masters else None
        self._trainer = [
            {k: jax.device_put(np.array(x, dtype), self._sharding(x, 0)) for k, x in state.items()}
            for state in pair
        ]
        self._server: Any = {
            k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding(x, x.ndim - 1))
            for k, x in pair[0].items()
        }
        self._publisher = jr.Publisher(folder, dtype="bfloat16", anchor_every=None)
        self._subscriber = jr.Subscriber(folder)

    def publish(self) -> int:
        self.report = self._publisher.publish(self._trainer[self._turn % 2])
        self._turn += 1
        return self.report.wire_bytes

    def pull(self) -> int:
        self._server = jax.block_until_ready(self._subscriber.pull(self._server, donate=True))
        return self.report.wire_bytes

    def check(self) -> None:
        for name, expected in self._pair[(self._turn - 1) % 2].items():
            if np.asarray(self._server[name]).tobytes() != expected.tobytes():
                raise SystemExit(f"The server's {name} differs from the trainer's.")

    def _sharding(self, tensor: np.ndarray, axis: int) -> jax.NamedSharding:
        fits = tensor.ndim > 1 and tensor.shape[axis] % self._mesh.size == 0
        return jax.NamedSharding(self._mesh, jax.P(*[None] * axis, "x") if fits else jax.P())


def dense_resend(weights: Snapshot, file: Path) -> int:
    """Writes all the weights durably to the same disk."""
    safetensors.numpy.save_file(weights, file)
    with file.open("rb") as handle:
        os.fsync(handle.fileno())
    return file.stat().st_size


def timed(call: Callable[[], int]) -> tuple[float, int]:
    started = time.perf_counter()
    size = call()
    return time.perf_counter() - started, size


def extra_memory(call: Callable[[], int]) -> int:
    """How far a call raises the process's resident memory at its peak. Needs Linux with glibc."""

    def status(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or freed memory would be reused and not counted.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS:")
    call()
    return status("VmHWM:") - before


def run(pair: list[Snapshot], folder: Path, options: argparse.Namespace) -> None:
    refit = Refit(pair, folder / "store", options)
    methods: dict[str, Callable[[], int]] = {
        HOST: lambda: len(peers.numpy_host(*pair)),
        PUBLISH: refit.publish,
        PULL: refit.pull,
        "zstd of the dense XOR": lambda: sum(map(len, peers.dense_xor(*pair))),
        "dense resend": lambda: dense_resend(pair[1], folder / "dense.safetensors"),
    }
    cold = [timed(call)[0] for call in (refit.publish, refit.pull) * 2]
    times, sizes = defaultdict(list), {}
    for _ in range(options.repeats):  # In turn, so that noise on the machine hits them all.
        for name, call in methods.items():
            seconds, sizes[name] = timed(call)
            times[name].append(seconds)
    on_cpu = sys.platform == "linux" and jax.default_backend() == "cpu"
    peaks = [extra_memory(call) for call in (refit.publish, refit.pull) * 3 if on_cpu]
    refit.check()

    report = refit.report
    print(
        f"jax {jax.__version__} on {options.devices} x {jax.devices()[0].device_kind}, "
        f"{os.cpu_count()} cores. {report.changed:,} of {report.total:,} elements changed "
        f"({report.changed / report.total:.3%}). Medians of {options.repeats}."
    )
    table = Table("method", "bytes", "per change", "ms", "x host", box=None, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for name, size in sizes.items():
        seconds = statistics.median(times[name])
        ratio = seconds / statistics.median(times[HOST])
        each = f"{size / report.changed:.2f}" if report.changed else "-"
        table.add_row(name, f"{size:,}", each, f"{1000 * seconds:.0f}", f"{ratio:.2f}")
    Console().print(table)
    print("Cold, with compilation: anchor publish {:.1f} s, pull {:.1f} s; ".format(*cold), end="")
    print("first delta publish {:.1f} s, pull {:.1f} s.".format(*cold[2:]))
    if peaks:
        publish, pull = (max(peaks[side::2]) / report.dense_bytes for side in (0, 1))
        print(f"Peak extra memory, of the model's size: publish {publish:.1%}, pull {pull:.1%}.")
    print("The server's weights are bit-identical to the trainer's.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--snapshots",
        nargs=2,
        type=Path,
        metavar=("OLD", "NEW"),
        help="two bf16 safetensors files (default: steps 10 and 11 of the recipe, made once)",
    )
    parser.add_argument("--devices", type=int, default=1, help="devices to shard over")
    parser.add_argument("--masters", action="store_true", help="publish from float32 weights")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    if min(options.devices, options.repeats) < 1:
        parser.error("--devices and --repeats must be at least 1")
    jax.config.update("jax_num_cpu_devices", options.devices)
    if options.snapshots:
        pair = [safetensors.numpy.load_file(file) for file in options.snapshots]
    else:
        pair = list(snapshot_pair(Path(__file__).parents[1] / ".cache" / "bench"))
    if odd := [name for state in pair for name, x in state.items() if x.dtype.name != "bfloat16"]:
        parser.error(f"expected bfloat16 tensors, but {odd[0]} is not one")
    with tempfile.TemporaryDirectory() as folder:
        run(pair, Path(folder), options)


if __name__ == "__main__":
    main()
