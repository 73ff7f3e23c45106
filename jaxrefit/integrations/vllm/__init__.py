"""A vLLM weight-transfer backend that pulls from a store, with no JAX in the server.

Start vLLM with ``--weight-transfer-config '{"backend": "jaxrefit"}'``. docs/vllm.md has the rest.

In vLLM's workers, ``engine`` is the backend. One rank on each host keeps the ``host_copy``, which
the others reach through ``sharing``. Each rank's ``loader`` writes it to the device and checks its
``digest``. ``jaxrefit follow`` drives servers with ``client`` or ``adapters``, in a ``rollout``.
"""


def register() -> None:
    """Names the backend. vLLM calls this in each of its processes, through an entry point."""
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    from jaxrefit.integrations.vllm import hooks

    WeightTransferEngineFactory.register_engine("jaxrefit", f"{__name__}.engine", "StoreEngine")
    hooks.answer_for_every_engine()
