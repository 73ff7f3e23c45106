"""The one module that calls Orbax. It stores a flat dict of arrays under escaped keys."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np

from jaxrefit.checkpoint.arrays import own_settings
from jaxrefit.core.errors import CorruptError, StoreError


def start_save(directory: Path, arrays: Mapping[str, Any]) -> Callable[[], None]:
    """Copies arrays to the host and starts to write them. The result waits for the end."""
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    # The digest is that of replica 0, so the data must be too, even if the replicas have drifted.
    context.array.saving.use_replica_parallel = False
    with _writing(), own_settings(), context:
        response = ocp.save_async(directory, {_escaped(key): x for key, x in arrays.items()})

    def finish() -> None:
        with _writing():
            response.result()

    return finish


def load(directory: Path, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """Reads some arrays, unverified. One with no sharding comes as NumPy."""
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    context.pytree.loading.partial_load = True
    # Each process reads alone, or one that met damage would leave the others at Orbax's barrier.
    context.multiprocessing.primary_host = ocp.multihost.process_index()
    context.multiprocessing.active_processes = {ocp.multihost.process_index()}
    target = {
        _escaped(key): np.broadcast_to(np.zeros((), x.dtype), x.shape) if x.sharding is None else x
        for key, x in wanted.items()
    }
    try:
        with own_settings(), context:
            found = ocp.load(directory, target, checkpointable_name="state")
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        raise CorruptError(
            f"{directory} is damaged, or cannot be read: {_reason(error)}\n"
            "Copy the checkpoint again, or load an earlier one."
        ) from error
    result = {key: found.get(_escaped(key)) for key in wanted}
    for key, array in result.items():
        is_array = isinstance(array, jax.Array | np.ndarray)
        if not is_array or (array.shape, array.dtype) != (wanted[key].shape, wanted[key].dtype):
            raise CorruptError(f"{directory} is damaged: {key} is not as its manifest says.")
    return result


def _escaped(key: str) -> str:
    return quote(key, safe="")


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise StoreError(f"The arrays could not be written: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    """The root cause, less the specs and source lines that TensorStore appends."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(error).split(" [source locations=")[0].split(" [tensorstore_spec")[0]
    return f"{type(error).__name__}: {text}"
