"""The policies, which say what the backward pass keeps and what it computes again."""

import dataclasses
import enum
import math
import re
from collections.abc import Callable
from typing import Any

import jax

from jaxrefit.core.errors import InputError, check_choice

Policy = Callable[..., Any]


class RematPolicy(enum.StrEnum):
    """The policies that a name alone specifies. Their plain strings work too."""

    NONE = "none"
    EVERYTHING_SAVEABLE = "everything_saveable"
    NOTHING_SAVEABLE = "nothing_saveable"
    DOTS_SAVEABLE = "dots_saveable"
    CHECKPOINT_DOTS = "checkpoint_dots"
    DOTS_WITH_NO_BATCH_DIMS_SAVEABLE = "dots_with_no_batch_dims_saveable"
    CHECKPOINT_DOTS_WITH_NO_BATCH_DIMS = "checkpoint_dots_with_no_batch_dims"
    OFFLOAD_DOT_WITH_NO_BATCH_DIMS = "offload_dot_with_no_batch_dims"
    MLP_NOTSAVEABLE = "mlp_notsaveable"
    ATTN_NOTSAVEABLE = "attn_notsaveable"
    MLP_ATTN_NOTSAVEABLE = "mlp_attn_notsaveable"


# These name JAX functions that make a policy from further arguments.
_FACTORIES = (
    "save_only_these_names",
    "save_any_names_but_these",
    "save_anything_except_these_names",
    "save_and_offload_only_these_names",
    "save_from_both_policies",
)

_PART_NAMES = {  # Attention comes first, so that a `MoeAttention` is one.
    "attn": re.compile(r"attn|attention|^mha$", re.IGNORECASE),
    "mlp": re.compile(r"mlp|ffn|feed_?forward|ffw|moe|^ff$", re.IGNORECASE),
}


def part_named(name: str) -> str | None:
    """``"attn"`` or ``"mlp"``, if the name of an attribute, a class or a value suggests one."""
    return next((part for part, names in _PART_NAMES.items() if names.search(name)), None)


@dataclasses.dataclass(frozen=True)
class PartPolicy:
    """Keeps nothing from the MLP, from attention, or from either.

    On a module, the parts are submodules, found by name. As an argument of ``jax.checkpoint`` it
    sees one operation at a time and no modules, so there it goes by shape: it keeps the matrix
    products but for those that widen (an MLP's) or have batch axes (attention's).
    """

    parts: tuple[str, ...]

    def __call__(self, primitive: Any, *operands: Any, **params: Any) -> bool:
        if primitive.name == "name":  # From jax.ad_checkpoint.checkpoint_name.
            return part_named(str(params["name"])) not in self.parts
        if primitive.name != "dot_general":
            return False
        (_, summed), (_, batch) = params["dimension_numbers"]
        if batch:
            return "attn" not in self.parts
        kernel = operands[1].shape
        inputs = math.prod(kernel[axis] for axis in summed)
        return "mlp" not in self.parts or math.prod(kernel) <= inputs * inputs


# Each is made once, since classes and compiled programs are cached by policy.
_OWN: dict[str, Policy] = {
    RematPolicy.NONE: jax.checkpoint_policies.everything_saveable,
    RematPolicy.OFFLOAD_DOT_WITH_NO_BATCH_DIMS: (
        jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    ),
    RematPolicy.MLP_NOTSAVEABLE: PartPolicy(("mlp",)),
    RematPolicy.ATTN_NOTSAVEABLE: PartPolicy(("attn",)),
    RematPolicy.MLP_ATTN_NOTSAVEABLE: PartPolicy(("mlp", "attn")),
}


def get_gradient_checkpoint_policy(name: RematPolicy | str | None) -> Policy:
    """The policy of that name, for ``jax.checkpoint``, ``auto_remat`` or ``remat_layers``.

    ``None`` and ``"none"`` keep everything. A name that starts with ``save_`` gives the JAX
    function that makes the policy, so call the result with the names to save.

    >>> get_gradient_checkpoint_policy("dots_saveable") is jax.checkpoint_policies.dots_saveable
    True
    """
    name = RematPolicy.NONE if name is None else name
    check_choice("policy", name, [*map(str, RematPolicy), *_FACTORIES])
    return _OWN.get(name) or getattr(jax.checkpoint_policies, name)


def resolve_policy(policy: RematPolicy | str | Policy | None) -> Policy | None:
    """The policy that a ``policy=`` argument means, or None if it turns remat off."""
    if policy is None or (isinstance(policy, str) and policy == RematPolicy.NONE):
        return None
    found = policy if callable(policy) else get_gradient_checkpoint_policy(policy)
    for name in _FACTORIES:
        if found is getattr(jax.checkpoint_policies, name):
            raise InputError(
                f"policy: expected a policy, found {name}, which makes one from its arguments. "
                f"Pass jax.checkpoint_policies.{name}(...)."
            )
    return found
