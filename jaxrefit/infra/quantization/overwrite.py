"""Variables whose gradient is their next value, and the optimizer wrapper that knows it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from flax import nnx

from jaxrefit.core.errors import InputError

if TYPE_CHECKING:
    import optax


class OverWriteWithGradient(nnx.Param):
    """State that the backward pass computes, and returns in the place of a gradient.

    It is a ``Param`` so that ``nnx.grad`` reaches it. An ordinary optimizer would step it as if
    that were a gradient: wrap yours in ``overwrite_with_gradient``.
    """


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Overwritten:
    """A flag for each leaf. ``nnx.Optimizer`` shows the variables' types only to ``init``."""

    flags: tuple[bool, ...]


class OverwriteState(NamedTuple):
    overwritten: _Overwritten
    inner_state: Any


def overwrite_with_gradient(
    optimizer: "optax.GradientTransformation",
) -> "optax.GradientTransformationExtraArgs":
    """Wraps an optax optimizer, so that ``OverWriteWithGradient`` variables take their gradients.

    ``optimizer`` never sees them, so they count in no norm and get no moments or decay. Their
    update is ``gradient - value``, which ``optax.apply_updates`` adds, so the result is exact up
    to a rounding of the larger of the two. Chain nothing after this.
    """
    import optax

    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise InputError(
            f"optimizer: expected one such as optax.adam(1e-3), found {optimizer!r:.80}."
        )

    def masked(tree: Any, flags: tuple[bool, ...]) -> optax.GradientTransformationExtraArgs:
        mask = jax.tree.unflatten(jax.tree.structure(tree), [not flag for flag in flags])
        return optax.masked(optimizer, lambda _: mask)

    def init(params: Any) -> OverwriteState:
        nodes = jax.tree.leaves(params, lambda node: isinstance(node, nnx.Variable))
        flags = tuple(
            isinstance(node, OverWriteWithGradient) for node in nodes for _ in jax.tree.leaves(node)
        )
        if not any(flags):
            raise InputError(
                "overwrite_with_gradient: expected an OverWriteWithGradient variable among the "
                "parameters, found none. Give init an nnx.State, not bare arrays, and with LoRA "
                "use wrt=(nnx.LoRAParam, jr.OverWriteWithGradient)."
            )
        return OverwriteState(_Overwritten(flags), masked(params, flags).init(params))

    def update(gradients: Any, state: OverwriteState, params: Any = None, **extra: Any) -> Any:
        if params is None:
            raise InputError("overwrite_with_gradient: update() needs the params. Pass them.")
        flags = state.overwritten.flags
        updates, inner = masked(gradients, flags).update(
            gradients, state.inner_state, params, **extra
        )
        leaves, structure = jax.tree.flatten(updates)
        rows = zip(flags, leaves, jax.tree.leaves(params), strict=True)
        changes = [new - old if flag else new for flag, new, old in rows]
        return jax.tree.unflatten(structure, changes), OverwriteState(state.overwritten, inner)

    return optax.GradientTransformationExtraArgs(init, update)
