# StarCoderBase 7B, laid out for nodes of 8 GPUs with 80 GB each.
defaults:
  - nemo_fim/starcoder@_global_
  - _self_

name: starcoder_7b
model:
  num_layers: 42
  hidden_size: 4096
  num_attention_heads: 32
  init_method_std: 0.015625
  pipeline_model_parallel_size: 2
