"""Layers that store only the weights that pruning kept."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxrefit.core.errors import InputError
from jaxrefit.infra.compress import decompress, replace_weights
from jaxrefit.infra.compressed import CompressedWeight, grouped, resized, ungrouped
from jaxrefit.infra.kinds import Layer, choose_layers
from jaxrefit.infra.placement import Placement, compute, has_values
from jaxrefit.infra.sparsity.pruning import Pruning, magnitude
from jaxrefit.infra.storage import report_sparse
from jaxrefit.infra.surgery import M, Pattern, operate

_FEW = 8  # Up to this many kept in a group, selects take the place of a scatter.


class SparseIndices(nnx.Variable):
    """Where a sparse weight's values go. ``nnx.grad`` would fail on them if they were a Param."""


class SparseWeight(CompressedWeight):
    """The same number of values from each group along the contracted axis, and their positions.

    So the shapes are static, and the output axes shard as the dense weight's do. A slot that is
    not in use has the position ``group``, which is outside the group, and so never trains.
    """

    def __init__(self, layer: Layer, pruning: Pruning) -> None:
        dense, axis = layer.dense_variable("sparsify"), layer.main_axis
        weight, size = dense.get_value(), dense.shape[axis]
        if not pruning.lossless:
            self.kept, self.group = pruning.groups(size)
        elif has_values(weight):
            self.kept, self.group = int(compute(_most_nonzeros, [weight], None, axis=axis)), size
        else:
            raise InputError(
                f"{layer.name}: expected values in which to count the zeros, found an abstract or "
                "traced weight. Pass sparsity or n_m, which fix the shapes."
            )
        shape = resized(dense.shape, axis, math.ceil(size / self.group) * self.kept)
        place = Placement.of(dense).derive(shape, range(len(shape)))
        super().__init__(dense, axis, place)
        values, indices = compute(
            _compress,
            [weight],
            (place.sharding, place.sharding),
            axis=axis,
            group=self.group,
            kept=self.kept,
            lossless=pruning.lossless,
        )
        self.values = place.variable(type(dense), values)
        # Named for the group, since 2:4 and 4:8 have the same shapes.
        setattr(self, f"group{self.group}_indices", place.variable(SparseIndices, indices))

    @property
    def format(self) -> str:
        return f"sparse {self.kept}:{self.group}"

    @property
    def stored(self) -> nnx.Variable:
        return self.values

    def get_value(self) -> jax.Array:
        return compute(
            _expand,
            [self.values.get_value(), getattr(self, f"group{self.group}_indices").get_value()],
            self.placement.sharding,
            axis=self._axis,
            group=self.group,
            kept=self.kept,
            size=self._length,
        )


def sparsify_layers(
    model: M,
    /,
    *,
    sparsity: float | None = None,
    n_m: tuple[int, int] | None = None,
    pattern: Pattern | None = None,
    verbose: bool = True,
    copy: bool = False,
) -> M:
    """Returns a model whose chosen layers store, and train, only their non-zero weights.

    The layers expand their weights as they run, so this saves memory and bytes, not arithmetic.
    It warns if the sparse form is the larger.

    >>> sparsify_layers(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), n_m=(2, 4)).kernel.values.shape
    (32, 32)

    Args:
        model: It is left unchanged.
        sparsity: First drops this share of each output's weights, the smallest in magnitude.
        n_m: First keeps the ``n`` largest of each ``m`` neighbours along the contracted axis.
        pattern: Chooses layers by path. None takes every linear layer.
        verbose: Allows a progress bar, and logs the bytes.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    pruning = Pruning.checked(sparsity, n_m)
    with operate(model, copy=copy) as result:
        layers = choose_layers(result, pattern, "pattern")
        replace_weights(result, layers, lambda x: SparseWeight(x, pruning), "pruning", verbose)
        report_sparse({layer.name: layer.weight for layer in layers}, verbose)
    return result


def densify_layers(model: M, /, *, pattern: Pattern | None = None, copy: bool = False) -> M:
    """Returns a model in which the sparse layers, or the chosen ones, are plain again.

    Args:
        model: It is left unchanged.
        pattern: Chooses among the sparse layers by path. None takes them all.
        copy: Also copies the untouched arrays, so that donating the result spares ``model``.
    """
    with operate(model, copy=copy) as result:
        decompress(result, SparseWeight, pattern, "pattern")
    return result


def _most_nonzeros(weight: jax.Array, *, axis: int) -> jax.Array:
    return (magnitude(weight) > 0).sum(axis).max(initial=1)


def _compress(
    weight: jax.Array, *, axis: int, group: int, kept: int, lossless: bool
) -> tuple[jax.Array, jax.Array]:
    groups = grouped(weight, axis, group)
    order = jnp.argsort(~magnitude(groups), axis, stable=True)
    indices = jnp.sort(jax.lax.slice_in_dim(order, 0, kept, axis=order.ndim + axis), axis)
    values = jnp.take_along_axis(groups, indices, axis)
    if lossless:
        indices = jnp.where(magnitude(values) > 0, indices, group)
    length = groups.shape[axis - 1] * kept
    indices = indices.astype(np.min_scalar_type(group))
    return ungrouped(values, axis, length), ungrouped(indices, axis, length)


def _expand(
    values: jax.Array, indices: jax.Array, *, axis: int, group: int, kept: int, size: int
) -> jax.Array:
    values, indices = grouped(values, axis, kept), grouped(indices, axis, kept).astype(np.int32)
    dense = jnp.zeros(resized(values.shape, axis, group), values.dtype)
    if kept <= _FEW:
        positions = jax.lax.broadcasted_iota(np.int32, dense.shape, dense.ndim + axis)
        slots = zip(jnp.split(values, kept, axis), jnp.split(indices, kept, axis), strict=True)
        for value, index in slots:
            dense = jnp.where(positions == index, value, dense)
    else:
        dense = jnp.put_along_axis(dense, indices, values, axis, inplace=False, mode="drop")
    return ungrouped(dense, axis, size)
