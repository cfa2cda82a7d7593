# StarCoderBase 1B, laid out for nodes of 8 GPUs with 80 GB each.
defaults:
  - nemo_fim/starcoder@_global_
  - _self_

name: starcoder_1b
model:
  num_layers: 24
  hidden_size: 2048
  num_attention_heads: 16
  init_method_std: 0.02209
  micro_batch_size: 4
