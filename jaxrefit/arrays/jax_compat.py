"""The private names of JAX that jaxrefit needs. No other module imports one."""

import atexit
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxrefit.core.errors import InputError
from jaxrefit.core.group import has_lost_a_process

# Arrays in containers, or an `nnx.State` or a module. JAX has no type for that.
PyTree: TypeAlias = Any


def key_value_client() -> Any:
    """The client of the key-value service that ``jax.distributed`` runs."""
    from jax._src.distributed import global_state  # JAX has no public name for the service.

    if global_state.client is None:
        raise InputError(
            "The weights span several processes, which must be able to reach each other. "
            "Call jax.distributed.initialize() when the program starts."
        )
    _skip_shutdown_after_a_death()
    return global_state.client


def einsum_with(dot_general: Callable[..., jax.Array], *operands: Any, **options: Any) -> jax.Array:
    """``jnp.einsum``, with another function in the place of ``lax.dot_general``."""
    return jnp.einsum(*operands, _dot_general=dot_general, **options)


def lowering_platforms(lowered: jax.stages.Lowered) -> Sequence[str]:
    """The platforms that a program was lowered for, which need not be those of this host."""
    return lowered._lowering._platforms or [jax.default_backend()]  # type: ignore[attr-defined]


@functools.cache
def _skip_shutdown_after_a_death() -> None:
    """Lets a process exit at once, and with its own status, after another one has died.

    At exit, JAX waits for every process of the program, and aborts when one does not come.
    """

    def disconnect() -> None:
        from jax._src.distributed import global_state

        if has_lost_a_process():
            for name in ("client", "service"):
                # Their destructors would abort too, so they are kept until the process ends.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(global_state, name)))
                setattr(global_state, name, None)

    atexit.register(disconnect)  # It runs before JAX's own function, which was registered earlier.


def bind_equation(equation: JaxprEqn, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of one equation of a jaxpr, under its own named scopes and mesh."""
    primitive, source = equation.primitive, equation.source_info
    params = primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # Older JAX.
    scopes = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scopes), equation.ctx.manager:
        results = primitive.bind(*functions, *operands, **params)
    return results if primitive.multiple_results else [results]


def default_memory_layout(device: Any, shape: tuple[int, ...], dtype: np.dtype) -> Layout | None:
    """How a device lays a shard out unless it is told otherwise, or None if it cannot say."""
    try:
        return Layout.from_pjrt_layout(device.client.get_default_layout(dtype, shape, device))
    except jax.errors.JaxRuntimeError:
        return None


def buffer_devices(sharding: jax.sharding.Sharding) -> list[Any]:
    """The device of each ``addressable_data`` of an array. Asking the buffers is far slower."""
    return list(sharding._addressable_device_assignment)


def are_row_major(arrays: Sequence[jax.Array]) -> bool:
    """Whether the shards of some arrays on CPU lie in memory as NumPy's would by default."""
    # The public `Array.format` takes ten times as long.
    return all(_is_row_major(array._pjrt_layout) for array in arrays)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=256)
def _is_row_major(pjrt_layout: Any) -> bool:
    layout = Layout.from_pjrt_layout(pjrt_layout)
    return not layout.tiling and list(layout.major_to_minor) == sorted(layout.major_to_minor)
