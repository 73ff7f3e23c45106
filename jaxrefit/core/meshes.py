"""The mesh axes that a sharding names, and stepping out of the caller's mesh."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import NamedSharding


def ways(sharding: NamedSharding, entry: Any) -> int:
    """Into how many shards an entry of a ``PartitionSpec`` cuts its axis."""
    return math.prod(sharding.mesh.shape[name] for name in mesh_axes(entry))


def mesh_axes(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


@contextlib.contextmanager
def outside_callers_mesh() -> Iterator[None]:
    """Arrays on other devices clash with that mesh. The caller's NaN checks are left too."""
    with jax.debug_nans(False), jax.debug_infs(False), contextlib.ExitStack() as stack:
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        yield
