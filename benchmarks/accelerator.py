"""Publish and pull of an 8B decoder on this host's devices, beside other ways to move its weights.

It needs 55 GB of device memory in all, 40 GB on the host, and 16 GB in the temporary directory. On
CPU it runs the same programs on a small decoder, which says nothing of an accelerator's speed.
"""

import argparse
import functools
import itertools
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxrefit as jr
from benchmarks import decoders
from benchmarks.decoders import Decoder, Shapes, Weights
from benchmarks.refit.peers import numpy_host, words
from jaxrefit.arrays.transfers import to_host

T = TypeVar("T")

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
MARKED = re.compile("(?<=<!-- accelerator -->).*?(?=<!-- end -->)", re.DOTALL)
DENSITIES = (0.001, 0.01, 0.03)
SMALL = Decoder(layers=4, width=1024, hidden=3584, key_width=256, vocabulary=8192)
METHODS = ("publish", "pull", "reading both trees", "dense copy to the host", "NumPy host method")


def timed(call: Callable[..., T], *arguments: object) -> tuple[float, T]:
    started = time.perf_counter()
    result = jax.block_until_ready(call(*arguments))
    return time.perf_counter() - started, result


@jax.jit
def read_both(old: Weights, new: Weights) -> list[jax.Array]:
    """Reads every word of two trees once, as any diff must."""
    return [jnp.max(lax.bitcast_convert_type(x, np.uint16)) for x in [*old.values(), *new.values()]]


def copy_to_host(weights: Weights) -> dict[str, np.ndarray]:
    leaves = {name: to_host(leaf) for name, leaf in weights.items()}
    are_views = jax.default_backend() == "cpu" and jax.local_device_count() == 1
    return jax.tree.map(np.copy, leaves) if are_views else leaves


def measure(shapes: Shapes, repeats: int, url: str) -> Iterator[list[str]]:
    """A row of the table for each density. The trainer splits rows, and the server columns."""
    weights, served = decoders.random_weights(shapes), decoders.abstract_weights(shapes, 1)
    publisher, subscriber = jr.Publisher(url, anchor_every=None), jr.Subscriber(url)
    pull, seeds = functools.partial(subscriber.pull, donate=True), itertools.count(1)
    publisher.warm_up(weights)
    subscriber.warm_up(served)
    publisher.publish(weights)
    served = pull(served)
    read_both(served, weights)
    for density in DENSITIES:
        samples = []
        for left in reversed(range(repeats)):
            if not left:  # The methods on the host take many seconds, so they get one step.
                copying, old = timed(copy_to_host, weights)
            weights = jax.block_until_ready(decoders.step(weights, density, next(seeds)))
            reading, _ = timed(read_both, served, weights)
            publishing, report = timed(publisher.publish, weights)
            pulling, served = timed(pull, served)
            samples.append((publishing, pulling, reading))
        new = copy_to_host(weights)
        on_the_host, _ = timed(numpy_host, old, new)
        for name, leaf in served.items():
            if not np.array_equal(words(to_host(leaf)), words(new[name])):
                raise SystemExit(f"{name}: the server's bits differ from the trainer's.")
        del old, new
        seconds = [*np.median(samples, axis=0), copying, on_the_host]
        sizes = f"{report.changed / report.total:.1%}", f"{report.wire_bytes / 1e6:,.1f}"
        yield [*sizes, *(f"{1e3 * x:,.0f}" for x in seconds)]
    publisher.close()


def table(shapes: Shapes, rows: list[list[str]]) -> str:
    device, parameters = jax.local_devices()[0], sum(map(math.prod, shapes.values()))
    hardware = f"{jax.local_device_count()} x {device.device_kind}, {os.cpu_count()} cores"
    caption = f"{parameters / 1e9:.2f}B parameters on {hardware}, jax {jax.__version__}."
    if device.platform == "cpu":
        caption += " **This is a CPU running the accelerators' programs, and not a GPU or TPU.**"
    header = ["changed", "delta, MB", *(f"{method}, ms" for method in METHODS)]
    lines = [f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows]]
    return "\n".join([caption, "", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="fewer layers, for a host with less memory")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--page", type=Path, default=PAGE, help="the page that gets the table")
    arguments = parser.parse_args()
    if not MARKED.search(arguments.page.read_text(encoding="utf-8")):
        parser.error(f"{arguments.page} lacks the lines <!-- accelerator --> and <!-- end -->.")
    os.environ["JAXREFIT_KERNELS"] = "accelerator"

    decoder = SMALL if jax.default_backend() == "cpu" else decoders.DECODERS["8B"]
    shapes = decoder._replace(layers=arguments.layers or decoder.layers).shapes()
    with tempfile.TemporaryDirectory() as url:
        text = table(shapes, list(measure(shapes, arguments.repeats, url)))
    print(text)
    page = MARKED.sub(lambda _: f"\n{text}\n\n", arguments.page.read_text(encoding="utf-8"))
    arguments.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
