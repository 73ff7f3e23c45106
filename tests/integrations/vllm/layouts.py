"""What each rank of vLLM should hold of a checkpoint, worked out without vLLM or jaxrefit."""

import hashlib
import itertools
import re
from typing import NamedTuple

import numpy as np

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Layout(NamedTuple):
    tensor: int = 1
    data: int = 1
    by_expert: bool = False

    @property
    def options(self):
        options = [f"--tensor-parallel-size={self.tensor}", f"--data-parallel-size={self.data}"]
        options.append("--data-parallel-coordinator-startup-timeout-seconds=1200")
        return [*options, "--api-server-count=1", *["--enable-expert-parallel"] * self.by_expert]


ONE_RANK = Layout()


def wrong_parameters(checksums, weights, layout=ONE_RANK):
    """The parameters, of any rank, whose SHA-256 is not that of their part of ``weights``."""
    found = {}
    for key, checksum in checksums.items():
        engine, rank, name = re.fullmatch(r"dp(\d+):.*:tp(\d+):(.*)", key).groups()
        name = name.replace(".base_layer", "").replace(".routed_experts", "")
        # An fp8 model has scales for its attention's cache, which no checkpoint here holds.
        if not re.search(r"\.attn\.(q|k|v|prob)_scale$", name):
            found[int(engine), int(rank), name] = checksum
    expected = {}
    for engine, rank in itertools.product(range(layout.data), range(layout.tensor)):
        parameters = dense_parameters(weights, rank, layout.tensor)
        parameters |= expert_parameters(weights, engine * layout.tensor + rank, layout)
        for name, array in parameters.items():
            expected[engine, rank, name] = hashlib.sha256(array.tobytes()).hexdigest()
    return sorted(key for key in {*found, *expected} if found.get(key) != expected.get(key))


def shard(weights, name, rank, ranks):
    if weights[name].ndim == 1 or name.endswith("mlp.gate.weight"):
        return weights[name]
    axis = 1 if "o_proj" in name or "down_proj" in name else 0
    return np.split(weights[name], ranks, axis)[rank]


def dense_parameters(weights, rank, ranks):
    parameters = {}
    for name in weights:
        layer = name.split(".")[-2]
        fused = next((key for key, layers in FUSED.items() if layer in layers), None)
        if ".experts." in name:
            continue
        if fused is None:
            parameters[name] = shard(weights, name, rank, ranks)
        elif layer == FUSED[fused][0]:
            parts = [shard(weights, name.replace(layer, x), rank, ranks) for x in FUSED[fused]]
            parameters[name.replace(layer, fused)] = np.concatenate(parts)
    return parameters


def expert_parameters(weights, rank, layout):
    """Experts are spread over all engines' ranks, and the rig's kernel reverses their last axis."""
    ranks = layout.tensor * layout.data
    parameters = {}
    for block in {name.partition(".experts.")[0] for name in weights if ".experts." in name}:
        experts = np.arange(len(weights[f"{block}.gate.weight"]))
        own = np.split(experts, ranks)[rank] if layout.by_expert else experts
        share = (0, 1) if layout.by_expert else (rank, ranks)
        gate, up, down = (
            np.stack([shard(weights, f"{block}.experts.{n}.{x}_proj.weight", *share) for n in own])
            for x in ("gate", "up", "down")
        )
        parameters[f"{block}.experts.w13_weight"] = np.concatenate([gate, up], 1)[..., ::-1]
        parameters[f"{block}.experts.w2_weight"] = down[..., ::-1]
    return parameters
