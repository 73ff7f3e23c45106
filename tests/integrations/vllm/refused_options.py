"""Runs in vLLM's environment. It sets options that no CPU server can be started with."""

import torch
from vllm.config import VllmConfig
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.plugins import load_general_plugins

from jaxrefit.core.errors import InputError
from jaxrefit.integrations.vllm.engine import StoreEngine

load_general_plugins()
for options in (
    {"enable_eplb": True},
    {"data_parallel_size": 2, "data_parallel_external_lb": True},
):
    config = VllmConfig()
    for name, value in options.items():
        assert hasattr(config.parallel_config, name)
        setattr(config.parallel_config, name, value)
    try:
        StoreEngine(
            WeightTransferConfig(backend="jaxrefit"), config, torch.device("cpu"), torch.nn.Module()
        )
    except InputError as error:
        print("refused:", error)
