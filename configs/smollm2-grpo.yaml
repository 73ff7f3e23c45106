# GRPO on sums, with a 135M-parameter model (a 270 MB download).
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
task:
  name: addition
  # The answer is begun for the model, so that a completion is a few tokens long.
  prompt: "<|im_start|>user\nWhat is {a}+{b}?<|im_end|>\n<|im_start|>assistant\n{a}+{b}="
  largest: 49
steps: 6
seed: 0

sampling:
  prompts: 8
  group_size: 4
  max_new_tokens: 4
  temperature: 1.0
training:
  learning_rate: 1e-6
refit:
  dtype: bfloat16

# The trainer splits each matrix in two along one dimension, and the rollout in three along the
# other: the model has three key-value heads.
trainer:
  mesh: {data: 2}
rollout:
  mesh: {model: 3}
