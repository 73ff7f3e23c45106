"""Stand-ins for a layer's weight, and a report of the bytes that they take.

A layer reads a stand-in as it would read the variable, so its code does not change.
"""

import logging
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding

from jaxrefit.arrays.flax_compat import AS_GRAPH
from jaxrefit.arrays.jax_compat import PyTree
from jaxrefit.arrays.sharding import mesh_axes, num_shards
from jaxrefit.arrays.weights import to_path
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.errors import InputError
from jaxrefit.core.paths import Path, format_path, is_quantization_state
from jaxrefit.core.reports import Table, Tabular
from jaxrefit.infra.placement import Placement, nbytes

logger = logging.getLogger(__name__)

GLOBAL_SCALE = "nvfp4_global_scale"  # The attribute that holds it, beside the codes.


class Quantized(nnx.Variable):
    """The codes or the scales of a quantized weight. It is not a ``Param``, so it never trains."""


class QuantizedParam(Quantized, nnx.Param):
    """The same, for layers that are not stacked on axis 0.

    Such a model scans its ``Param``s over that axis and all other state over axis 0, as MaxText
    does. Train it with a filter such as ``nnx.LoRAParam``, since codes have no gradient.
    """


def _of_value(name: str) -> Callable[..., Any]:
    def method(self: "ComputedWeight", /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.get_value(), name)(*args, **kwargs)

    return method


class ComputedWeight:
    """A read-only weight that is computed on each read: ``weight[...]`` is the dense array."""

    # What code commonly does with a variable, without indexing it first.
    astype, reshape, transpose = map(_of_value, ("astype", "reshape", "transpose"))
    __add__, __radd__ = map(_of_value, ("__add__", "__radd__"))
    __sub__, __rsub__ = map(_of_value, ("__sub__", "__rsub__"))
    __mul__, __rmul__ = map(_of_value, ("__mul__", "__rmul__"))
    __matmul__, __rmatmul__ = map(_of_value, ("__matmul__", "__rmatmul__"))
    __truediv__, __pow__, __neg__ = map(_of_value, ("__truediv__", "__pow__", "__neg__"))
    __array__ = _of_value("__array__")

    @property
    def shape(self) -> Shape:
        raise NotImplementedError

    def get_value(self) -> jax.Array:
        raise NotImplementedError

    def __getitem__(self, index: Any) -> jax.Array:
        return self.get_value() if index is ... else self.get_value()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        raise InputError(
            f"A {type(self).__name__} is computed from other arrays, so it cannot be assigned to. "
            "Change the weight before the surgery, or with nnx.update."
        )

    def __jax_array__(self) -> jax.Array:
        return self.get_value()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value(self) -> jax.Array:
        return self.get_value()

    @property
    def T(self) -> jax.Array:
        return self.get_value().T


class CompressedWeight(ComputedWeight, nnx.Module):
    """A weight that is stored in arrays of its own rank, in which one axis is shorter.

    The layer keeps its class and its code, and reads this in place of the variable.

    Attributes:
        _position: The shortened axis. It is counted from the front if it comes before the axes for
            ``scan``, and from the back otherwise, so it stays true when those are removed.
        _length: Its length in the dense weight.
        _dtype: The dtype of the dense weight.
    """

    def __init__(self, dense: nnx.Variable, axis: int, stack_axis: int, stored: Placement) -> None:
        was = Placement.of(dense)
        self._position = dense.ndim + axis if dense.ndim + axis < stack_axis else axis
        self._length = was.shape[axis]
        self._dtype = np.dtype(jax.dtypes.canonicalize_dtype(dense.dtype))
        self._variable_type = type(dense)
        # An axis that became too short to shard gets these back when the weight is expanded.
        self._lost_mesh_axes = None if stored.spec[axis] else was.spec[axis]
        self._lost_name = None if stored.names[axis] else was.names[axis]

    @property
    def _axis(self) -> int:
        """The shortened axis, as a negative number."""
        return self._position if self._position < 0 else self._position - self.stored.ndim

    @property
    def has_product(self) -> bool:
        """Whether the layer should multiply with ``product``, and not with the dense weight."""
        return False

    def product(self, x: jax.Array, equation: str, like: Any) -> jax.Array | None:
        """``einsum(equation, x, weight)`` with the type of ``like``, or None if it cannot."""
        return None

    @property
    def format(self) -> str:
        raise NotImplementedError

    @property
    def stored(self) -> nnx.Variable:
        """The variable that holds the elements."""
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return resized(self.stored.shape, self._axis, self._length)

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    @dtype.setter
    def dtype(self, value: Any) -> None:
        """``model.set_attributes(dtype=...)`` means the dtype that layers compute in, not this."""

    @property
    def placement(self) -> Placement:
        """The placement of the dense weight."""
        stored = Placement.of(self.stored)
        dense = stored.derive(self.shape, range(self.ndim))
        spec, names = list(dense.spec), list(dense.names)
        names[self._axis] = stored.names[self._axis] or self._lost_name
        if isinstance(dense.sharding, NamedSharding) and not spec[self._axis]:
            free = set(dense.sharding.mesh.axis_names).difference(*map(mesh_axes, spec))
            lost = self._lost_mesh_axes  # The model may have moved to another mesh since.
            if (
                free.issuperset(mesh_axes(lost))
                and self._length % num_shards(dense.sharding, lost) == 0
            ):
                spec[self._axis] = lost
        return dense.respecified(spec, names)

    def as_variable(self, value: Any) -> nnx.Variable:
        """A variable like the one that this replaced."""
        return self.placement.variable(self._variable_type, value)


Weight = nnx.Variable | CompressedWeight


def placement_of(weight: Weight) -> Placement:
    return weight.placement if isinstance(weight, CompressedWeight) else Placement.of(weight)


def with_value(weight: Weight, value: Any) -> nnx.Variable:
    """A new, plain variable that can take the place of ``weight``."""
    return weight.as_variable(value) if isinstance(weight, CompressedWeight) else weight.copy(value)


def is_float_matrix(leaf: Any) -> bool:
    return getattr(leaf, "ndim", 0) > 1 and leaf.size and jnp.issubdtype(leaf.dtype, jnp.floating)


def is_spared(path: Path) -> bool:
    """Whether a leaf is no weight matrix, though it has two axes in a stack of layers."""
    return is_quantization_state(path) or path[-1:] in (("bias",), ("scale",), (GLOBAL_SCALE,))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def grouped(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Splits a negative ``axis`` into groups, padded with zeros. ``axis`` is then within one."""
    at = x.ndim + axis
    x = jnp.pad(x, [(0, -x.shape[at] % size if n == at else 0) for n in range(x.ndim)])
    return x.reshape(*x.shape[:at], -1, size, *x.shape[at + 1 :])


def ungrouped(x: jax.Array, axis: int, length: int) -> jax.Array:
    """The inverse of ``grouped``, for an axis that was of that length."""
    at = x.ndim + axis - 1
    return lax.slice_in_dim(lax.collapse(x, at, at + 2), 0, length, axis=at)


class StoredWeight(NamedTuple):
    path: str
    format: str
    dense_bytes: int
    stored_bytes: int


@dataclass(frozen=True)
class StorageReport(Tabular):
    """The result of ``storage_report``. It prints as a table.

    Attributes:
        weights: For each quantized or sparse weight, its ``path``, ``format``, ``dense_bytes`` and
            ``stored_bytes``. The last counts scales and indices.
    """

    weights: tuple[StoredWeight, ...]

    @property
    def dense_bytes(self) -> int:
        """What all of ``weights`` would take as plain arrays."""
        return sum(weight.dense_bytes for weight in self.weights)

    @property
    def stored_bytes(self) -> int:
        """What they take, with their scales and indices."""
        return sum(weight.stored_bytes for weight in self.weights)

    def _table(self) -> Table:
        rows = [*self.weights, ("total", "", self.dense_bytes, self.stored_bytes)]
        return Table(
            [(p, f, f"{dense:,}", f"{n:,}", f"{n / dense:.1%}") for p, f, dense, n in rows],
            ("weight", "format", "dense bytes", "stored bytes", "share"),
        )


def storage_report(weights: PyTree) -> StorageReport:
    """The bytes of the quantized and sparse weights in a model or a tree, which may be abstract."""
    found = {}
    for keys, node in nnx.iter_graph(weights, **AS_GRAPH):
        node = node.get_raw_value() if isinstance(node, nnx.Variable) else node
        if isinstance(node, CompressedWeight) or is_sparse_array(node):
            found[format_path(to_path(keys))] = node
    if not found:
        raise InputError(
            f"Expected a quantized or sparse weight in {type(weights).__name__}, found none. "
            "Pass the result of a surgery, or of apply_sparsity_to_params."
        )
    return _report(found)


def report_sparse(weights: Mapping[str, Any], verbose: bool) -> None:
    report = _report(weights)
    if verbose:
        logger.info("Sparse weights:\n%s", report)
    if larger := [weight for weight in report.weights if weight.stored_bytes > weight.dense_bytes]:
        path, kind, dense, stored = larger[0]
        warnings.warn(
            f"The sparse form is larger than the dense one for {len(larger)} of "
            f"{len(report.weights)} weights: {path} takes {stored:,} bytes as {kind}, and took "
            f"{dense:,}. Prune more, or leave them dense.",
            stacklevel=3,
        )


def is_sparse_array(node: Any) -> bool:
    sparse = sys.modules.get("jax.experimental.sparse")  # It is slow to import.
    return sparse is not None and isinstance(node, sparse.JAXSparse)


def _report(weights: Mapping[str, Any]) -> StorageReport:
    return StorageReport(
        tuple(
            StoredWeight(
                path,
                getattr(weight, "format", type(weight).__name__.lower()),
                nbytes(weight),
                sum(map(nbytes, jax.tree.leaves(weight))),
            )
            for path, weight in weights.items()
        )
    )
