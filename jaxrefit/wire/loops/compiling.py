"""How a loop is compiled, cached on disk, and called."""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Generic, ParamSpec, TypeVar

import llvmlite.binding
import numba
import numpy as np
import xxhash
from numba.extending import register_jitable

P = ParamSpec("P")
R = TypeVar("R")

# An array that a loop writes to. Every other array is read-only inside the loop.
Output = Annotated[np.ndarray, "output"]

# Numba's `int(x)` leaves an unsigned integer unsigned, and one mixed with a signed one is a float.
int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]

# A loop allocates nothing, so it needs no reference counts, and it never divides by zero.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that only loops call. LLVM inlines it into them."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


class Loop(Generic[P, R]):
    """A function of C-contiguous arrays and integers, compiled once for each set of dtypes."""

    def __init__(self, function: Callable[P, R]) -> None:
        self._function = function
        self._variants: dict[tuple[np.dtype, ...], Callable[..., R]] = {}
        self._lock = threading.Lock()
        functools.update_wrapper(self, function)

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        dtypes = tuple([x.dtype for x in arguments if isinstance(x, np.ndarray)])
        if dtypes not in self._variants:
            with self._lock:
                if dtypes not in self._variants:
                    self._variants[dtypes] = _compile(self._function, arguments)
        return self._variants[dtypes](*arguments, **keywords)


def _compile(function: Any, arguments: tuple[Any, ...]) -> Any:
    signature = _signature(function, arguments)
    variant = _renamed(function, signature)
    compile_with = functools.partial(numba.njit, signature, nogil=True, **_OPTIONS)
    try:
        return compile_with(cache=True)(variant)
    except (OSError, RuntimeError):  # Numba has found no directory that it can write to.
        return compile_with(cache=False)(variant)


def _signature(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    kinds: list[Any] = []
    parameters = inspect.signature(function).parameters.values()
    for parameter, argument in zip(parameters, arguments, strict=True):
        if isinstance(argument, np.ndarray):
            element = numba.from_dtype(argument.dtype)
            is_input = parameter.annotation != Output
            kinds.append(numba.types.Array(element, argument.ndim, "C", readonly=is_input))
        else:
            kinds.append(numba.int64)
    return tuple(kinds)


def _renamed(function: Any, signature: tuple[Any, ...]) -> Any:
    """A copy of a function, under a name that gives this variant a cache file of its own.

    Numba numbers the variants of one name as they come. Two processes that compile at once could
    give one number to different code, and a later process would then load the wrong one.
    """
    variant = types.FunctionType(function.__code__, function.__globals__)
    tag = xxhash.xxh3_64_hexdigest(f"{signature} {_environment()}".encode())
    variant.__qualname__ = f"{function.__name__}_{tag}"
    return variant


@functools.cache
def _environment() -> str:
    """All else that compiled code depends on. Numba overlooks the helpers in other files."""
    sources = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    processor = llvmlite.binding.get_host_cpu_features().flatten()
    checks_bounds = numba.config.BOUNDSCHECK  # type: ignore[attr-defined]
    versions = f"{xxhash.xxh3_64_hexdigest(b''.join(sources))} {numba.__version__}"
    return f"{versions} {processor} {checks_bounds}"
