"""train.py with checks. After each step's sampling it reports to demo.py, and waits."""

import argparse
import json
import urllib.request
from multiprocessing.connection import Connection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tunix
from flax import nnx, traverse_util

from examples.tunix_fleet import train
from jaxrefit.integrations.tunix import to_hf
from tests.integrations.vllm.layouts import wrong_parameters


@nnx.jit
def logprobs_of_each_next_token(model: Any, tokens: jax.Array, temperature: float) -> Any:
    batch, length = tokens.shape
    positions = jnp.tile(jnp.arange(length), (batch, 1))
    mask = jnp.tile(jnp.tri(length, dtype=bool), (batch, 1, 1))
    logits, _ = model(tokens, positions, None, mask)
    logprobs = jax.nn.log_softmax(logits[:, :-1] / temperature)
    return jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1)[..., 0]


def mean_difference(model: Any, output: Any, temperature: float) -> float:
    """Between the servers' log-probabilities of their tokens, and the model's."""
    prompts = output.left_padded_prompt_tokens
    tokens = np.zeros((len(prompts), prompts.shape[1] + train.LENGTH), np.int32)
    for row, length in enumerate(output.prompt_lengths):
        sequence = [*prompts[row, -length:], *output.tokens[row]]
        tokens[row, : len(sequence)] = sequence
    ours = np.asarray(logprobs_of_each_next_token(model, tokens, temperature))
    differences = []
    for row, length in enumerate(output.prompt_lengths):
        theirs = output.logprobs[row]
        differences.extend(abs(ours[row, length - 1 :][: len(theirs)] - theirs))
    return float(np.mean(differences))


def checksums(address: str) -> dict[str, str]:
    """vLLM's own SHA-256 of each live parameter."""
    body = json.dumps({"action": "checksum"}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/weight_checker", body, headers)
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)["checksums"]


def run(options: argparse.Namespace, demo: Connection) -> None:
    class CheckedCluster(tunix.RLCluster):
        earlier = None  # The model of the step before.

        def generate(self, *arguments: Any, **keywords: Any) -> Any:
            output = super().generate(*arguments, **keywords)
            actor = self.actor_trainer.model
            graph, state = nnx.split(actor)
            served = jax.tree.map(lambda x: x.astype(jnp.bfloat16), state)
            rounded = nnx.merge(graph, jax.tree.map(lambda x: x.astype(jnp.float32), served))
            temperature = self.cluster_config.rollout_config.temperature
            row = {
                "step": self.global_steps,
                "version": self.rollout.report.version,
                "bytes": self.rollout.report.wire_bytes or self.rollout.report.anchor_bytes,
                "reward": float(np.mean(train.reward([], output.text))),
                "difference": mean_difference(rounded, output, temperature),
                "earlier": self.earlier and mean_difference(self.earlier, output, temperature),
            }
            self.earlier = rounded
            demo.send(row)

            tensors = traverse_util.flatten_dict(to_hf(actor)(served), sep=".")
            tensors = jax.tree.map(np.asarray, tensors)
            demo.send({x: wrong_parameters(checksums(x), tensors) for x in demo.recv()})
            demo.recv()
            return output

    train.train(options, CheckedCluster)
    demo.send(None)
