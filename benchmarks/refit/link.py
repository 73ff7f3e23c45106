"""Whole refits through a throttled store, on weights that the model was not fitted to."""

import functools
import statistics
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import obstore

from benchmarks.refit.cases import BF16, load, random_weights, trained
from benchmarks.refit.ends import Devices, Refit
from benchmarks.refit.measure import CODECS, timed
from benchmarks.refit.peers import Snapshot
from benchmarks.refit.slow_store import BUCKET, slow_store


def measure_links(files: tuple[Path, Path]) -> dict[str, Any]:
    """``idle`` is a refit with next to no work or bytes, which leaves the store's requests."""
    old, new = map(load, files)
    half = {name: x[: len(x) // 2 or 1] for name, x in new.items()}
    tiny = random_weights(1, (32, 32))
    with slow_store() as (options, link):

        def refits(name: str, pair: list[Snapshot], speeds: list[float]) -> list[dict[str, Any]]:
            print(f"throttled store: {name}", file=sys.stderr)
            devices, rows = Devices(1), []
            states = [devices.trainer(x) for x in pair]
            for codec in CODECS:
                link.value = float("inf")
                refit = Refit(
                    f"s3://{BUCKET}/{name}-{codec}", codec, devices.server(pair[0]), options
                )
                steps = [functools.partial(_step, refit, state) for state in states]
                for step in steps:
                    step()
                sizes = {"elements": refit.report.total, "changed": refit.report.changed}
                for link.value in speeds:
                    seconds = statistics.median(timed(step)[0] for step in steps * 2)
                    rows.append({"method": codec, "link": link.value, "seconds": seconds, **sizes})
                refit.check(pair[1])
            return rows

        idle = refits("idle", [tiny, trained(tiny, 0.01)], [float("inf")])[0]["seconds"]
        rows = refits("real", [old, new], [2.5e5, 2e6])
        rows += refits("half", [half, trained(half, 0.02)], [2e6, 1.6e7])
        seconds, _ = timed(functools.partial(_dense, Devices(1).trainer(half), options))
    return {"idle": idle, "rows": [*rows, rows[-1] | {"method": "dense", "seconds": seconds}]}


def _step(refit: Refit, state: Any) -> int:
    refit.publish(state)
    return refit.pull()


def _dense(weights: dict[str, jax.Array], options: dict[str, Any]) -> int:
    store = obstore.store.from_url(f"s3://{BUCKET}/dense", **options)
    data = b"".join(np.asarray(x).tobytes() for x in weights.values())
    obstore.put(store, "weights", data, use_multipart=False)
    fetched = np.frombuffer(obstore.get(store, "weights").bytes(), BF16)
    return jax.block_until_ready(jax.device_put(fetched)).nbytes
