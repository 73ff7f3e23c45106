"""The rollout engine for Tunix's ``ClusterConfig``, and a cluster that publishes with any other."""

import functools
import inspect
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jaxrefit as jr
from jaxrefit.core.errors import check_choice, check_count, check_flag, is_finite, shown
from jaxrefit.integrations.frameworks import require
from jaxrefit.integrations.vllm.routes import Routes

_TIMEOUT_SECONDS = 1800.0
_SERVER_OPTIONS = ("url", "storage_options", "frozen", "relay")


def rollout_engine(
    url: str | os.PathLike[str] | None = None,
    *,
    publisher: "jr.Publisher | None" = None,
    servers: Sequence[str] | None = None,
    max_lag: int = 0,
    timeout: float = _TIMEOUT_SECONDS,
    update_servers: bool = True,
    server_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> functools.partial[Any]:
    """Returns a ``rollout_engine`` for ``ClusterConfig``.

    With ``servers``, it samples on vLLM servers that follow the publisher's store. Without, it is
    Tunix's own sampler, and each sync is a ``copy_weights``. The arguments from ``max_lag`` to
    ``server_options`` need ``servers``.

    Args:
        url: A store. Each sync is also published there, in the sampler's names and dtypes. A LoRA
            actor publishes its adapters alone.
        publisher: For servers that want other names or dtypes. It is given the whole actor at each
            sync, for its own ``export=`` and ``dtype=``.
        servers: Addresses, such as ``"http://host:8000"``.
        max_lag: How many steps older than the actor the weights of a sample may be. Above 0,
            sampling goes on while a version is uploaded and staged.
        timeout: The most seconds to wait for the store, for a fresh server, or for one sample.
        update_servers: False leaves the updates to ``jaxrefit follow``.
        server_options: How the servers reach the store: ``storage_options``, ``relay``, and a
            ``url`` if theirs is not the publisher's. ``frozen`` names the tensors that keep their
            checkpoint's values.
        options: For the ``Publisher`` of ``url``, such as ``codec``, ``keep`` and
            ``storage_options``.
    """
    update_servers = check_flag("update_servers", update_servers)
    require("tunix")
    if publisher is not None:
        _check_publisher(publisher, "A store's URL is the first argument.")
    if url is not None and publisher is not None:
        raise jr.InputError("rollout_engine: expected a url or a publisher, found both.")
    _check_store_options(url, options)
    if servers is None:
        defaults = (0, _TIMEOUT_SECONDS, True, None)
        if (max_lag, timeout, update_servers, server_options) != defaults:
            raise jr.InputError(
                "rollout_engine: max_lag, timeout, update_servers and server_options are about "
                "servers, but no servers were given."
            )
        from jaxrefit.integrations.tunix.rollout import RefitRollout

        return functools.partial(RefitRollout, url=url, publisher=publisher, options=options)

    if publisher is None:
        raise jr.InputError(
            "servers: expected a publisher too, since vLLM needs Hugging Face names. Pass "
            "publisher=jaxrefit.Publisher(url, export=to_hf(actor), dtype='bfloat16')."
        )
    if not is_finite(timeout) or timeout <= 0:
        raise jr.InputError(f"timeout: expected some seconds, found {shown(timeout)}.")
    from jaxrefit.integrations.tunix.fleet_rollout import FleetRollout

    return functools.partial(
        FleetRollout,
        publisher=publisher,
        servers=_checked_addresses(servers),
        max_lag=check_count("max_lag", max_lag, 0),
        timeout=timeout,
        update_servers=update_servers,
        server_options=_checked_server_options(server_options or {}, update_servers),
    )


def publishing_cluster(publisher: "jr.Publisher", **arguments: Any) -> Any:
    """Returns an ``RLCluster`` that also publishes each step, whichever engine samples.

    Its ``report`` is the ``PublishReport`` of the newest version.

    Args:
        publisher: It is given the whole actor, for its own ``export=`` and ``dtype=``.
        arguments: Those of ``RLCluster``.
    """
    require("tunix")
    _check_publisher(publisher, "Pass jaxrefit.Publisher(url).")
    from jaxrefit.integrations.tunix.cluster import PublishingCluster

    return PublishingCluster(publisher, **arguments)


def _check_publisher(publisher: Any, advice: str) -> None:
    if not isinstance(publisher, jr.Publisher):
        raise jr.InputError(
            f"publisher: expected a jaxrefit.Publisher, found {publisher!r:.80}. {advice}"
        )


def _check_store_options(url: Any, options: Mapping[str, Any]) -> None:
    known = inspect.signature(jr.Publisher).parameters.keys() - {"url", "export", "dtype"}
    for name in options:
        if name in ("export", "dtype"):
            raise jr.InputError(
                f"{name}: the store at url has the sampler's own names and dtypes. For others, "
                f"pass publisher=jaxrefit.Publisher(url, {name}=...) instead."
            )
        if name not in known:
            raise jr.InputError(f"rollout_engine: expected one of {sorted(known)}, found {name!r}.")
        if url is None:
            raise jr.InputError(f"{name}: this is an option of a store, but no url was given.")


def _checked_addresses(servers: Any) -> list[str]:
    is_list = isinstance(servers, Sequence) and not isinstance(servers, str)
    if not (is_list and servers and all(isinstance(address, str) for address in servers)):
        raise jr.InputError(
            f"servers: expected a list such as ['http://host:8000'], found {shown(servers)}."
        )
    try:
        addresses = [Routes(address, _TIMEOUT_SECONDS).address for address in servers]
    except jr.InputError as error:
        raise jr.InputError(str(error).replace("--server:", "servers:")) from None
    if len(set(addresses)) < len(addresses):
        raise jr.InputError(f"servers: expected each address once, found {shown(servers)}.")
    return addresses


def _checked_server_options(options: Mapping[str, Any], update_servers: bool) -> dict[str, Any]:
    if options and not update_servers:
        raise jr.InputError(
            "server_options: with update_servers=False, give these to `jaxrefit follow` instead."
        )
    for name in options:
        check_choice("server_options", name, _SERVER_OPTIONS)
    try:
        return json.loads(json.dumps(options, default=os.fspath))
    except TypeError:
        raise jr.InputError("server_options: expected values that JSON can hold.") from None
