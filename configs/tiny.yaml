# A random two-layer model learns to count. It needs no download.
model:
  # Most of this run is compilation, once for each shape of leaf, so all kernels share one shape.
  random:
    vocab_size: 10
    hidden_size: 64
    intermediate_size: 64
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 16
    tie_word_embeddings: true
task:
  name: counting
steps: 25
seed: 0

sampling:
  prompts: 32
  group_size: 8
  max_new_tokens: 3
training:
  # Large enough to learn in seconds, so most weights change at every step. For sparse deltas,
  # see smollm2-grpo.yaml.
  learning_rate: 3e-3
refit:
  dtype: bfloat16

trainer:
  mesh: {data: 2, model: 2}
  axis_type: explicit
rollout:
  mesh: {model: 2}
  axis_type: auto
