"""Runs in vLLM's environment. The digest's form for accelerators is run here on CPU tensors."""

import torch

from jaxrefit.integrations.vllm.digest import device_digests, digests

torch.manual_seed(0)
data = torch.randint(0, 256, (2**25 + 40_003,), dtype=torch.uint8)
matrix = torch.randn(300, 500).bfloat16()
tensors = [data[:0], data[:1], data[1:16_387], data, matrix, matrix.T, matrix[:, 7], matrix[0, 0]]
assert device_digests(tensors) == digests(tensors)
assert device_digests([data[:0]]) == digests([data[:0]])
assert digests([matrix.T]) == digests([matrix.T.contiguous()])

variants = [matrix, matrix.T, matrix.flip(0), matrix.flip(1), -matrix, torch.zeros_like(matrix)]
for place in range(0, matrix.numel(), 1009):
    for bit in (1, -(2**15)):
        variants.append(matrix.clone())
        variants[-1].view(-1).view(torch.int16)[place] ^= bit
two_signs = matrix.clone()
two_signs[0, [3, 7]] *= -1
variants.append(two_signs)
assert len(set(digests(variants))) == len(variants)
