# A random mixture of experts learns to count, with the rollout's routes replayed and traced.
# It needs no download. Afterwards: jaxrefit check-trace logs/r3_trace
model:
  random:
    vocab_size: 10
    hidden_size: 64
    intermediate_size: 8
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 16
    tie_word_embeddings: true
    num_local_experts: 16
    num_experts_per_tok: 4
task:
  name: counting
steps: 25
seed: 0

sampling:
  prompts: 32
  group_size: 8
  max_new_tokens: 3
training:
  learning_rate: 3e-3
refit:
  dtype: bfloat16
routing:
  # With false, the `rerouted` column shows how often the float32 trainer picks other experts.
  replay: true
  trace: logs/r3_trace
  trace_steps: 4

# The `model` axis gives each device whole experts.
trainer:
  mesh: {data: 2, model: 2}
  axis_type: explicit
rollout:
  mesh: {model: 2}
  axis_type: auto
