"""What the backend adds to vLLM's own classes, where vLLM offers no way to extend them."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core_client import AsyncMPClient, DPLBAsyncMPClient

_PREFIX = "jaxrefit_"
_CALLS = ("stage", "status", "hold", "release", "unknown_tensors", "model_settings")


def answer_for_every_engine() -> None:
    """Makes ``collective_rpc`` return every rank's result of the backend's calls.

    Under data parallelism vLLM calls all the engines, and returns the first one's results alone.
    It still does for any other call.
    """

    async def collective_rpc_async(
        client: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> list[Any]:
        call = (method, timeout, args, kwargs)
        if not (isinstance(method, str) and method.startswith(_PREFIX)):
            return await AsyncMPClient.collective_rpc_async(client, *call)
        results = []
        for of_one_engine in await client.call_utility_all_async("collective_rpc", *call):
            results += of_one_engine
        return results

    DPLBAsyncMPClient.collective_rpc_async = collective_rpc_async


@functools.cache
def extend_worker(worker_class: Any, backend_class: Any) -> None:
    """Offers the backend's calls to ``collective_rpc``, and tells the backend about sleep.

    vLLM's own calls to a backend return nothing, so they cannot tell when staging has ended. This
    adds methods as ``--worker-extension-cls`` would, and leaves that option free.
    """
    for name in _CALLS:
        setattr(worker_class, _PREFIX + name, _call_of_backend(name))
    sleep = worker_class.sleep
    wake_up = worker_class.wake_up

    def sleep_and_tell(worker: Any, level: int = 1) -> None:
        if isinstance(worker.weight_transfer_engine, backend_class):
            worker.weight_transfer_engine.note_sleep()
        sleep(worker, level)

    def wake_up_and_tell(worker: Any, tags: list[str] | None = None) -> None:
        wake_up(worker, tags)
        if isinstance(worker.weight_transfer_engine, backend_class):
            worker.weight_transfer_engine.note_wake_up(tags)

    worker_class.sleep = sleep_and_tell
    worker_class.wake_up = wake_up_and_tell


def _call_of_backend(name: str) -> Callable[..., Any]:
    def call(worker: Any, *arguments: Any, **keywords: Any) -> Any:
        return getattr(worker.weight_transfer_engine, name)(*arguments, **keywords)

    return call
