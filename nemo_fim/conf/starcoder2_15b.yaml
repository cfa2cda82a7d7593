# StarCoder2 15B, laid out for nodes of 8 GPUs with 80 GB each.
defaults:
  - nemo_fim/starcoder2@_global_
  - _self_

name: starcoder2_15b
model:
  num_layers: 40
  hidden_size: 6144
  num_attention_heads: 48
  init_method_std: 0.01275
  num_query_groups: 4
  rotary_base: 100000
  share_embeddings_and_output_weights: false
  tensor_model_parallel_size: 4
  sequence_parallel: true
