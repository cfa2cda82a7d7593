# @package _global_
# StarCoder's architecture. With one KV group it cannot use tensor parallelism in megatron-core 0.13.
defaults:
  - /nemo_fim/gpt@_global_
  - /nemo_fim/hook@_global_
  - _self_

model:
  encoder_seq_length: 8192
  position_embedding_type: learned_absolute
  num_query_groups: 1
  tokenizer:
    type: ${oc.select:prepared.tokenizer,bigcode/starcoder}
