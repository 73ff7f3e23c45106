"""Time to save and load a real model's weights, beside plain Orbax in the same run."""

import argparse
import contextlib
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from rich.console import Console
from rich.table import Table

import jaxrefit as jr
from jaxrefit.files.access import remove, resolve
from jaxrefit.recipes.hub import model_directory
from tests.buckets import gcs_bucket


def target(directory: Path, devices: int, axis: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The model's tensors, each split along ``axis`` over some devices."""
    mesh = jax.make_mesh((devices,), ("x",), devices=jax.devices()[:devices])
    return {
        name: x.update(sharding=jax.NamedSharding(mesh, jax.P(*[None] * (axis % x.ndim), "x")))
        for name, x in jr.checkpoint.list_hf(directory).items()
    }


def measure(model: Path, devices: int, rounds: int, scratch: str) -> dict[str, list[float]]:
    """Seconds for each call. Whichever library goes first in one round goes second in the next."""
    from orbax.checkpoint import v1 as ocp  # Only now that the environment leads to the emulator.

    rows, columns = target(model, devices, 0), target(model, devices, -1)
    loads = {"load": rows} | ({"load, split by columns": columns} if devices > 1 else {})
    seconds = defaultdict(list)

    def timed(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        result = jax.block_until_ready(function(*arguments))
        seconds[name].append(time.perf_counter() - start)
        return result

    @contextlib.contextmanager
    def new_path() -> Iterator[str]:
        yield (path := f"{scratch}/{uuid.uuid4().hex}")
        remove(resolve(path))

    libraries = [
        ("jaxrefit", jr.save_checkpoint, jr.load_checkpoint),
        ("Orbax", ocp.save, ocp.load),
    ]
    for _ in range(rounds):
        for library, save, load in libraries:
            # New arrays each time, since Orbax leaves their host copies cached in them.
            weights = timed("load_hf", jr.checkpoint.load_hf, model, rows)
            with new_path() as path:
                timed(f"{library} save", save, path, weights)
                for name, wanted in loads.items():
                    timed(f"{library} {name}", load, path, wanted)
        libraries.reverse()
        if "://" not in scratch:
            with new_path() as path:
                timed("save_hf", jr.checkpoint.save_hf, path, weights)
            with new_path() as path, jr.Checkpointer(path) as checkpointer:
                weights = jr.checkpoint.load_hf(model, rows)
                timed("Checkpointer.save, until it returns", checkpointer.save, 0, weights)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--emulator", action="store_true", help="save to Cloud Storage's emulator")
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", max(options.devices))
    model = model_directory(options.model)
    table = Table("devices", "call", "jaxrefit, s", "Orbax, s", "ratio", "first call's ratio")
    for devices in options.devices:
        with gcs_bucket() if options.emulator else tempfile.TemporaryDirectory() as scratch:
            seconds = measure(model, devices, options.rounds, scratch)
        for name, ours in seconds.items():
            call = name.removeprefix("jaxrefit ")
            cells = [f"{statistics.median(ours):.2f}"]
            if theirs := seconds.get(f"Orbax {call}"):
                ratio = statistics.median(ours) / statistics.median(theirs)
                cells += [
                    f"{x:.2f}" for x in (statistics.median(theirs), ratio, ours[0] / theirs[0])
                ]
            if not name.startswith("Orbax"):
                table.add_row(str(devices), call, *cells)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
