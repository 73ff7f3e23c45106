"""Memory, threads, open files and the time of a pull, over a long run. It needs Linux."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.table import Table

import jaxrefit as jr


def status(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])


def run(folder: Path, versions: int, keep: int | None) -> None:
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(4, 256, 256)).astype(jnp.bfloat16)
    held = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in weights]
    header = "versions", "resident MB", "threads", "open files", "objects", "pull ms", "CPU ms"
    table, times = Table(*header, box=None, pad_edge=False), []
    with jr.Publisher(folder, keep=keep) as publisher, jr.Subscriber(folder) as subscriber:
        for version in range(1, versions + 1):
            weights.view(np.uint16).reshape(-1)[rng.integers(0, weights.size, 500)] += 1
            publisher.publish_async([jnp.array(x) for x in weights]).result()
            started = time.perf_counter(), time.process_time()
            held = jax.block_until_ready(subscriber.pull(held, donate=True))
            times.append((time.perf_counter() - started[0], time.process_time() - started[1]))
            if version % (versions // 5) == 0:
                row = (
                    version,
                    f"{status('VmRSS:') / 1000:.1f}",
                    status("Threads:"),
                    len(list(Path("/proc/self/fd").iterdir())),
                    len(list(folder.glob("*/*"))),
                    *(f"{1000 * statistics.median(x):.2f}" for x in zip(*times, strict=True)),
                )
                table.add_row(*map(str, row))
                times.clear()
    if np.stack(held).tobytes() != weights.tobytes():
        raise SystemExit("The server's weights differ from the trainer's.")
    Console().print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, default=1000)
    parser.add_argument("--keep", type=int, help="anchors to keep (default: all)")
    options = parser.parse_args()
    if options.versions < 5:
        parser.error("--versions must be at least 5")
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), options.versions, options.keep)


if __name__ == "__main__":
    main()
