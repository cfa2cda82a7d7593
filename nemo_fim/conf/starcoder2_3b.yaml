# StarCoder2 3B, laid out for nodes of 8 GPUs with 80 GB each.
defaults:
  - nemo_fim/starcoder2@_global_
  - _self_

name: starcoder2_3b
model:
  num_layers: 30
  hidden_size: 3072
  num_attention_heads: 24
  init_method_std: 0.018042
  num_query_groups: 2
  rotary_base: 999999.4420358813
