# StarCoder 15.5B, laid out for nodes of 8 GPUs with 80 GB each.
defaults:
  - nemo_fim/starcoder@_global_
  - _self_

name: starcoder_15b
model:
  num_layers: 40
  hidden_size: 6144
  num_attention_heads: 48
  init_method_std: 0.01275
  pipeline_model_parallel_size: 4
