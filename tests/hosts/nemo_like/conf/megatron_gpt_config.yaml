# A user's YAML: NeMo's keys with no FIM, and none of our hooks.
defaults:
  - /nemo_fim/gpt@_global_
  - _self_

name: mine
trainer:
  devices: 1
model:
  num_layers: 2
  hidden_size: 32
  num_attention_heads: 4
  num_query_groups: null
  encoder_seq_length: 96
  activations_checkpoint_granularity: null
  activations_checkpoint_method: null
  activations_checkpoint_num_layers: null
  tokenizer:
    type: null
  data:
    add_fim: false
    allow_changed_resume: false
    fim: null
