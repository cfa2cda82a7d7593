# StarCoderBase 3B, laid out for nodes of 8 GPUs with 80 GB each.
defaults:
  - nemo_fim/starcoder@_global_
  - _self_

name: starcoder_3b
model:
  num_layers: 36
  hidden_size: 2816
  num_attention_heads: 22
  init_method_std: 0.01884
  micro_batch_size: 2
