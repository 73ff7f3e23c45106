"""A vLLM plug-in that stands in for the compiled CPU kernels, which PyPI's wheel lacks.

It is enough to decode and to sample, also with experts and in fp8. None of the code that loads
weights is replaced.
"""

import os
import socket
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch


class Request(NamedTuple):
    place: int  # In the batch.
    state: int  # Its row in the runner's tables.
    tokens: slice  # Its part of the batch's tokens.

    @property
    def length(self):
        return self.tokens.stop - self.tokens.start


def requests(states, query_starts):
    edges = query_starts.tolist()
    for place, state in enumerate(states.tolist()):
        yield Request(place, state, slice(edges[place], edges[place + 1]))


class Kernels:
    """Each has the name and the arguments of a function in ``vllm._cpu_ops``."""

    def gather_block_table_cpu(table, output, states, num_blocks, padded):
        for place, state in enumerate(states.tolist()):
            used = slice(int(num_blocks[state]))
            output[place, used] = table[state, used]

    def compute_slot_mapping_cpu(table, slots, states, starts, positions, block_size, enabled, pad):
        slots[:] = pad
        if enabled:
            for request in requests(states, starts):
                own = positions[request.tokens]
                blocks = table[request.state].long()[own // block_size]
                slots[request.tokens] = blocks * block_size + own % block_size

    def prepare_prefill_inputs_cpu(inputs, _, states, starts, all_tokens, prompt_lengths, computed):
        for request in requests(states, starts):
            first = int(computed[request.state])
            if first < prompt_lengths[request.state]:
                inputs[request.tokens] = all_tokens[request.state, first:][: request.length]

    def get_prompt_logprobs_token_ids_cpu(count, starts, states, computed, all_tokens):
        following = torch.zeros(count, dtype=torch.int64)
        for request in requests(states, starts):
            first = int(computed[request.state]) + 1
            following[request.tokens] = all_tokens[request.state, first:][: request.length]
        return following

    def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
        lengths[:] = 0
        for request in requests(states, starts):
            first = int(computed[request.state])
            positions[request.tokens] = torch.arange(first, first + request.length)
            lengths[request.place] = first + request.length

    def combine_sampled_and_draft_tokens_cpu(inputs, states, sampled, starts, lengths, prompts, *_):
        ends = []
        for request in requests(states, starts):
            ends.append(request.tokens.stop - 1)
            if lengths[request.place] > prompts[request.state]:
                inputs[ends[-1]] = int(sampled[request.state])
        return torch.tensor(ends)

    def post_update_cpu(states, computed, last, _, sampled, counts, rejected, starts, all_, totals):
        for request in requests(states, starts):
            state, place = request.state, request.place
            if state < 0:
                continue
            computed[state] += request.length - int(rejected[place])
            for token in sampled[place, : counts[place]].tolist():
                last[state] = token
                all_[state, totals[state]] = token
                totals[state] += 1

    def gumbel_sample_cpu(logits, states, temperatures, seeds, positions, apply_temperature, *_):
        """The largest logit after Gumbel noise is a draw from the softmax."""
        tokens = logits.argmax(dim=-1)
        for row, state in enumerate(states.tolist()):
            temperature = float(temperatures[state])
            if temperature > 0:
                rng = np.random.default_rng([int(seeds[state]) % 2**64, int(positions[row])])
                noise = torch.from_numpy(rng.gumbel(size=logits.shape[1]))
                scaled = logits[row].double() / (temperature if apply_temperature else 1)
                tokens[row] = (scaled + noise).argmax()
        return tokens

    def cpu_topk_topp_exact(logits, k, p):
        from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

        logits.copy_(apply_top_k_top_p_pytorch(logits.clone(), k, p))

    def cpu_attn_get_scheduler_metadata(**_):
        return None

    def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
        """A cache is ``[blocks, heads, block size, head size]``."""
        real, block_size = slots >= 0, key_cache.shape[2]
        for cache, new in ((key_cache, key), (value_cache, value)):
            by_slot = cache.transpose(1, 2)
            by_slot[slots[real] // block_size, slots[real] % block_size] = new[: len(slots)][real]

    def cpu_attention_with_kv_cache(*, query, output, query_start_loc, seq_lens, **given):
        for request in requests(torch.arange(len(query_start_loc) - 1), query_start_loc):
            positions = torch.arange(int(seq_lens[request.place]))
            block_size = given["key_cache"].shape[2]
            blocks = given["block_table"][request.place].long()[positions // block_size]
            repeats = query.shape[1] // given["key_cache"].shape[1]
            keys, values = (
                given[cache][blocks, :, positions % block_size].repeat_interleave(repeats, 1)
                for cache in ("key_cache", "value_cache")
            )
            scores = torch.einsum("qhd,khd->hqk", query[request.tokens].float(), keys.float())
            future = positions > positions[-request.length :, None]
            weights = (scores * given["scale"]).masked_fill(future, -torch.inf).softmax(dim=-1)
            output[request.tokens] = torch.einsum("hqk,khd->qhd", weights, values.float())


def prepack_experts(weight, output, isa):
    """Reverses an axis, since the real one changes the layout too."""
    output.copy_(weight.flip(-1))
    if os.environ.get("RIG_FICKLE_PREPACK"):  # Stands for a step that a reload cannot repeat.
        output += torch.rand_like(output)


def run_experts(output, x, gate_up, down, gate_up_bias, down_bias, shares, chosen, *_):
    """vLLM gives this no map of the experts, so its text is not the model's if they are spread."""
    output.zero_()
    for expert in range(len(down)):
        share = (shares * (chosen == expert)).sum(dim=1, keepdim=True)
        gate, up = (x.float() @ gate_up[expert].flip(-1).float().T).chunk(2, dim=-1)
        hidden = torch.nn.functional.silu(gate) * up
        output += (share * (hidden @ down[expert].flip(-1).float().T)).to(output.dtype)


def all_gather_rows(communicator, tensors, dim=0, sizes=None):
    """The engines of a mixture of experts exchange tokens with this, and with the next."""
    if isinstance(tensors, list):
        return [all_gather_rows(communicator, tensor) for tensor in tensors]
    everyone = [None] * communicator.world_size
    torch.distributed.all_gather_object(everyone, tensors.clone(), communicator.cpu_group)
    return torch.cat(everyone)


def reduce_scatter_rows(communicator, tensor, dim=0, sizes=None):
    total = communicator.all_reduce(tensor.clone())
    return total.split(sizes or len(total) // communicator.world_size)[communicator.rank_in_group]


def quantize_to_fp8(output, values, scale, group_shape):
    output.copy_((values.float() / scale).clamp(-448, 448))


def fp8_product(x, codes, scales, block, bias, dtype, is_packed):
    rows, columns = codes.shape
    scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return (x.float() @ (codes.float() * scales[:rows, :columns]).T).to(dtype)


def register():
    from vllm import _cpu_ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.kernels.linear.fp8 import cpu as fp8_kernels
    from vllm.platforms.cpu import CpuPlatform

    for name, kernel in vars(Kernels).items():
        if not name.startswith("_"):
            setattr(_cpu_ops, name, kernel)
    torch.compiler.set_stance("force_eager")  # The sampler would take half a minute to compile.
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.prepack_moe_weight = prepack_experts
    torch.ops._C.cpu_fused_moe = run_experts
    CpuCommunicator.all_gatherv = all_gather_rows
    CpuCommunicator.reduce_scatterv = reduce_scatter_rows
    torch.ops._C.static_scaled_fp8_quant = quantize_to_fp8
    torch.ops._C.fp8_scaled_mm_cpu = fp8_product
    # As on a GPU, the codes stay in the checkpoint's layout.
    torch.ops._C.convert_weight_packed = lambda codes: codes.data
    for kernel in (fp8_kernels.CPUFp8BlockLinearKernel, fp8_kernels.CPUFp8PerTensorLinearKernel):
        kernel.is_supported = classmethod(lambda *_, **__: (True, None))

    if os.environ.get("RIG_HOST_FOR_EACH_RANK"):
        socket.gethostname = lambda: f"host-{os.getpid()}"

    # On x86, vLLM demands triton-cpu. This takes the model runner that it uses on Arm instead.
    check_config = CpuPlatform.check_and_update_config

    def check_as_if_with_triton(config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            check_config(config)

    CpuPlatform.check_and_update_config = staticmethod(check_as_if_with_triton)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
