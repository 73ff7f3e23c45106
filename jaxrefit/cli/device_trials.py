"""The weights that `jaxrefit check-device` sends through the devices, and how it judges them."""

import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrefit.arrays.transfers import to_host
from jaxrefit.core import dtypes
from jaxrefit.core.dtypes import DTYPES, Shape
from jaxrefit.core.errors import RefitError, StoreError
from jaxrefit.sync.publisher import Publisher
from jaxrefit.sync.subscriber import Subscriber


class Trial(NamedTuple):
    """One leaf through some versions.

    Attributes:
        versions: The trainer's leaf in each version, under what a message calls that version.
        served: The dtype that the server holds.
        in_background: Whether to use ``publish_async``, and delete the leaf as soon as it returns.
    """

    versions: dict[str, np.ndarray]
    served: np.dtype
    in_background: bool = False


def patterns(dtype: np.dtype) -> np.ndarray:
    count = 2 if dtype == np.bool_ else 2 ** dtypes.itemsize_bits(dtype)
    return np.arange(count, dtype=dtypes.word_dtype(dtype))


def every_pattern(dtype: np.dtype, num_devices: int) -> Trial:
    """In a delta a third of the rows change, so each pattern also lies beside changes."""
    words = patterns(dtype)
    columns = 128 * num_devices
    rows = -(-words.size // (columns * num_devices)) * num_devices
    first = np.resize(words, (rows, columns)).repeat(3, axis=0)
    second = first.copy()
    second[::3] ^= 1
    versions = {
        "an anchor": first,
        "a delta from each pattern": second,
        "a delta to each pattern": first,
        "a whole leaf": first ^ words[-1],
    }
    return Trial({name: state.view(dtype) for name, state in versions.items()}, dtype)


def real_shapes(num_devices: int) -> Iterator[tuple[str, Trial]]:
    """Leaves like a real model's, on which a compiler may choose other code than on small ones."""
    bfloat16 = DTYPES["bfloat16"]
    float32 = DTYPES["float32"]
    # Both sides' shards are over 1024 columns wide, and the leaf is cut into several cells.
    rows = -(-2048 // num_devices**2) * num_devices
    wide = (rows, 2080 * num_devices)
    stacked = (3, 40 * num_devices, 136 * num_devices)
    small = (40 * num_devices, 136 * num_devices)
    yield "wide leaves", Trial(_random_steps(wide, bfloat16), bfloat16)
    yield "stacked leaves", Trial(_random_steps(stacked, bfloat16), bfloat16)
    yield "float32", Trial(_random_steps(small, float32), float32)
    yield "float32 masters", Trial(_random_steps(small, float32), bfloat16)
    yield "publish_async", Trial(_random_steps(stacked, bfloat16), bfloat16, in_background=True)


def first_fault(trial: Trial, mesh: Mesh) -> str | None:
    """Publishes by rows and pulls by columns. It compares on the host, and trusts no digest."""
    first = next(iter(trial.versions.values()))
    leading = [None] * (first.ndim - 2)
    rows = NamedSharding(mesh, PartitionSpec(*leading, "devices"))
    columns = NamedSharding(mesh, PartitionSpec(*leading, None, "devices"))
    served = {"leaf": jax.ShapeDtypeStruct(first.shape, trial.served, sharding=columns)}
    narrowed = None if trial.served == first.dtype else trial.served
    with (
        tempfile.TemporaryDirectory() as url,
        Publisher(url, dtype=narrowed) as publisher,
        Subscriber(url) as subscriber,
    ):
        for version, values in trial.versions.items():
            try:
                leaf = jax.device_put(values, rows)
                expected = values if narrowed is None else to_host(leaf.astype(narrowed))
                sent = dtypes.host_words(expected)
                _publish(publisher, leaf, trial.in_background)
                served = subscriber.pull(served, donate=True)
                found = dtypes.host_words(to_host(served["leaf"]))
            except StoreError:  # The temporary directory is at fault, and not the devices.
                raise
            except (RefitError, jax.errors.JaxRuntimeError) as error:
                return f"Sending {version} failed. {error}"
            wrong = np.flatnonzero(found != sent)
            if wrong.size:
                return (
                    f"After {version}, {wrong.size:,} of {sent.size:,} elements are wrong. The "
                    f"first is {found.flat[wrong[0]]:#x}, and should be {sent.flat[wrong[0]]:#x}."
                )
    return None


def _publish(publisher: Publisher, leaf: jax.Array, in_background: bool) -> None:
    if not in_background:
        publisher.publish({"leaf": leaf})
        return
    upload = publisher.publish_async({"leaf": leaf})
    leaf.delete()
    upload.result()


def _random_steps(shape: Shape, dtype: np.dtype) -> dict[str, np.ndarray]:
    """Random bits. The first delta leaves a round mostly padding, and the next needs several."""
    rng = np.random.default_rng(0)
    word = dtypes.word_dtype(dtype)
    words = rng.integers(0, np.iinfo(word).max, shape, word, endpoint=True)
    versions = {"an anchor": words.view(dtype)}
    for name, density in [("a sparse delta", 0.001), ("a dense delta", 0.1)]:
        flips = rng.integers(1, np.iinfo(word).max, shape, word, endpoint=True)
        words = words ^ flips * (rng.random(shape, np.float32) < density)
        versions[name] = words.view(dtype)
    return versions
