# StarCoder2 7B, laid out for nodes of 8 GPUs with 80 GB each.
defaults:
  - nemo_fim/starcoder2@_global_
  - _self_

name: starcoder2_7b
model:
  num_layers: 32
  hidden_size: 4608
  num_attention_heads: 36
  init_method_std: 0.018042
  num_query_groups: 4
  rotary_base: 1000000
  tensor_model_parallel_size: 2
  sequence_parallel: true
