"""What each process writes and reads when a 2-process trainer feeds a 3-process server.

A *share* is the bytes of all the parts over the number of processes.
"""

import argparse
import functools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from rich.console import Console
from rich.table import Table

import jaxrefit as jr
from benchmarks.pod import launch, serve
from jaxrefit.store.backends import Store

SHAPE, LEAVES, DENSITY = (3072, 6144), 2, 0.01
SPECS = {"aligned": jax.P("x"), "crossed": jax.P(None, "x")}


def states() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    old = (0.02 * rng.standard_normal((LEAVES, *SHAPE), np.float32)).astype(jnp.bfloat16)
    return [old, (old.view(np.uint16) + (rng.random(old.shape) < DENSITY)).view(old.dtype)]


def written(call: Callable[[], object]) -> int:
    """The bytes of parts that this process wrote during a call."""
    sizes, create = [], Store.create

    def counting(store: Store, key: str, pieces: Any) -> bool:
        if key.startswith("parts/"):
            sizes.append(sum(map(len, pieces)))
        return create(store, key, pieces)

    with mock.patch.object(Store, "create", counting):
        call()
    return sum(sizes)


def work(job: list[str]) -> dict[str, list[int]]:
    side, folder = job
    mesh, moved = jax.make_mesh((jax.device_count(),), ("x",)), {}
    for case, spec in SPECS.items() if side == "server" else [("rows", jax.P("x"))]:
        sharding, moved[case] = jax.NamedSharding(mesh, spec), []
        publisher, subscriber = jr.Publisher(folder), jr.Subscriber(folder)
        held = [jax.ShapeDtypeStruct(SHAPE, jnp.bfloat16, sharding=sharding)] * LEAVES
        for version, state in enumerate(states()):
            weights = [jax.make_array_from_callback(SHAPE, sharding, x.__getitem__) for x in state]
            if side == "trainer":
                step = {"step": version}
                size = written(functools.partial(publisher.publish, weights, metadata=step))
            else:
                held = subscriber.pull(held, version=version)
                size = subscriber.last_pull.store_bytes
                if jr.digest(held) != jr.digest(weights):
                    raise SystemExit("The server's weights differ from the trainer's.")
            moved[case].append(size)
    return moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2, help="devices of a trainer process")
    devices = parser.parse_args().devices
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for side, processes, each in (("trainer", 2, devices), ("server", 3, 2)):
            with launch("benchmarks.shares", processes, each, [side, folder]) as wait:
                results[side] = wait()
        totals = [
            sum(x.stat().st_size for x in Path(folder).glob(f"parts/{n:012d}*")) for n in (0, 1)
        ]
    table = Table("side", "anchor, in shares", "delta, in shares", box=None, pad_edge=False)
    for side, ranks in results.items():
        for case in ranks[0]:
            shares = np.array([rank[case] for rank in ranks]) / totals * len(ranks)
            table.add_row(f"{side}, {case}", *(json.dumps(x) for x in shares.T.round(2).tolist()))
    Console().print(table)
    print(f"The anchor has {totals[0]:,} bytes of parts, and the delta {totals[1]:,}.")


if __name__ == "__main__":
    serve(work) if sys.argv[1:] and sys.argv[1].startswith("[") else main()
