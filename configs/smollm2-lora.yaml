# GRPO on sums with LoRA, on a 135M-parameter model (a 270 MB download). Both processes read the
# frozen base from the model's files, and only the adapters go through the store.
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
  # Adapters start at zero, and need a higher rate than the weights themselves.
  learning_rate: 5e-5
lora:
  rank: 8
  alpha: 16
  pattern: "[qv]_proj$"
  # With `folded`, the rollout is a plain model, and gets its kernels with the adapters added in.
  send: adapters
refit:
  dtype: bfloat16

trainer:
  mesh: {data: 2}
rollout:
  mesh: {model: 3}
