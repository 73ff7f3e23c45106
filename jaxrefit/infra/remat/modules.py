"""Modules whose call is rematerialized: new classes, and layers of an existing model."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
from flax import nnx

from jaxrefit.core.errors import InputError
from jaxrefit.infra.layers import Mixin, change_class, plain_class, with_mixin, without_mixin
from jaxrefit.infra.remat.blocks import find_blocks, find_parts, outermost
from jaxrefit.infra.remat.mirror import call_through
from jaxrefit.infra.remat.policies import PartPolicy, Policy, RematPolicy, resolve_policy
from jaxrefit.infra.surgery import M, Pattern, operate, select, sites


def auto_remat(
    *modules: type[M],
    policy: RematPolicy | str | Policy | None = RematPolicy.NOTHING_SAVEABLE,
    prevent_cse: bool = True,
) -> tuple[type[M], ...]:
    """For each class, which is left as it is, a subclass whose ``__call__`` is rematerialized.

    A call takes any arguments. Flags, strings and numbers stay Python values, and what it writes
    to variables, such as batch statistics and RNG counts, is kept.

    Args:
        modules: Subclasses of ``nnx.Module`` that define ``__call__``.
        policy: A name or a JAX policy. ``None`` or ``"none"`` returns the classes themselves.
        prevent_cse: As in ``jax.checkpoint``. False is safe, and faster, inside ``scan``.

    >>> (Attention,) = auto_remat(nnx.MultiHeadAttention, policy="dots_saveable")
    >>> Attention.__name__
    'RematMultiHeadAttention'
    """
    resolved = _checked(policy, prevent_cse)
    for cls in modules:
        if not (isinstance(cls, type) and issubclass(cls, nnx.Module)):
            found = cls.__name__ if isinstance(cls, type) else f"a {type(cls).__name__}"
            raise InputError(
                f"modules: expected subclasses of nnx.Module, found {found}. "
                "Use remat_layers for a model that exists, and jax.checkpoint for a function."
            )
        if not any("__call__" in vars(base) for base in cls.__mro__):
            raise InputError(f"{cls.__name__}: expected a class with a __call__ to rematerialize.")
    if resolved is None:
        return modules
    return tuple(_rematerialized(cls, resolved, prevent_cse) for cls in modules)


def remat_layers(
    model: M,
    /,
    *,
    pattern: Pattern | None = None,
    policy: RematPolicy | str | Policy | None = RematPolicy.NOTHING_SAVEABLE,
    prevent_cse: bool = True,
    copy: bool = False,
) -> M:
    """A new model in which the chosen layers are rematerialized, as by ``auto_remat``.

    Args:
        model: Any module, concrete or abstract. It is left as it is.
        pattern: Searched in the dotted paths of the modules that can be called. Of nested matches,
            the outermost is taken. By default, the model's repeated blocks.
        policy: A name or a JAX policy. It replaces the one that a chosen layer has.
            ``None`` or ``"none"`` changes no layer.
        prevent_cse: As in ``jax.checkpoint``. False is safe, and faster, inside ``scan``.
        copy: Copy the arrays. Otherwise, to donate the result frees those of ``model`` too.
    """
    resolved = _checked(policy, prevent_cse)
    with operate(model, copy=copy) as twin:
        if resolved is not None:
            candidates = [site for site in sites(twin) if callable(site.module)]
            if not candidates:
                raise InputError(
                    f"model: expected a module with a __call__ in {type(model).__name__}, found "
                    "none. Wrap the method that you call in jax.checkpoint."
                )
            if pattern is None:
                chosen = find_blocks(candidates)
            else:
                chosen = outermost(select(candidates, pattern, "pattern"))
            for site in chosen:
                _rematerialize(site.module, resolved, prevent_cse)
    return twin


class _Remat(Mixin):
    _mixin_prefix = "Remat"


def _checked(policy: RematPolicy | str | Policy | None, prevent_cse: bool) -> Policy | None:
    if not isinstance(prevent_cse, bool):
        raise InputError(f"prevent_cse: expected True or False, found {prevent_cse!r}.")
    resolved = resolve_policy(policy)
    if not isinstance(resolved, Hashable):
        raise InputError(f"policy: expected a hashable one, as JAX does, found {policy!r}.")
    return resolved


def _rematerialize(layer: nnx.Module, policy: Policy, prevent_cse: bool) -> None:
    change_class(layer, _rematerialized(type(layer), policy, prevent_cse))


def _rematerialized(cls: type, policy: Policy, prevent_cse: bool) -> Any:
    return with_mixin(without_mixin(cls, _Remat), _mixin(plain_class(cls), policy, prevent_cse))


@functools.cache
def _mixin(base: type, policy: Policy, prevent_cse: bool) -> type[Mixin]:
    class Remat(_Remat):
        @functools.wraps(base.__call__, updated=())  # `nnx.Sequential` reads the signature.
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return _call(plain_call, policy, prevent_cse, self, args, kwargs)

    def plain_call(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super(Remat, layer).__call__(*args, **kwargs)  # type: ignore[misc]

    return Remat


def _call(
    function: Callable[..., Any], policy: Policy, prevent_cse: bool, layer: Any, *rest: Any
) -> Any:
    """``function(layer, *rest)``, under the policy.

    No JAX policy can drop one part's values and keep all others: it is not told where an operation
    comes from, and a value refused under a name is kept without it. So the parts are wrapped.
    """
    nothing = jax.checkpoint_policies.nothing_saveable
    if isinstance(policy, PartPolicy):
        kinds = policy.parts
        parts = [(kind, part) for kind, part in find_parts(layer) if kind in kinds]
        if any(part is layer for _, part in parts):
            policy = nothing
        elif {kind for kind, _ in parts} == set(kinds):

            def with_wrapped_parts(twin: Any, *rest: Any) -> Any:
                for kind, part in find_parts(twin):
                    if kind in kinds:
                        _rematerialize(part, nothing, prevent_cse)
                return function(twin, *rest)

            return call_through(lambda body: body, with_wrapped_parts, layer, *rest)

    checkpoint = functools.partial(jax.checkpoint, policy=policy, prevent_cse=prevent_cse)
    return call_through(checkpoint, function, layer, *rest)
