# GRPO on sums, on a 135M-parameter model (a 270 MB download). The rollout serves NVFP4 projections.
# The trainer keeps float32 weights, but computes with the same rounded ones, and so stays on-policy.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: addition
  prompt: "<|im_start|>user\nWhat is {a}+{b}?<|im_end|>\n<|im_start|>assistant\n{a}+{b}="
  largest: 49
steps: 6
seed: 0

sampling:
  prompts: 8
  group_size: 4
  max_new_tokens: 4
training:
  learning_rate: 1e-6
quantize:
  method: nvfp4
  fake: true
refit:
  # For what is not quantized: the embedding and the norms.
  dtype: bfloat16

trainer:
  mesh: {data: 2}
rollout:
  mesh: {model: 3}
