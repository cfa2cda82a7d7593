# @package _global_
# StarCoder2's architecture, and its FIM within repositories.
defaults:
  - /nemo_fim/gpt@_global_
  - /nemo_fim/hook@_global_
  - _self_

model:
  encoder_seq_length: 16384
  position_embedding_type: rope
  window_size: [4095, 0]  # 4,096 with the token itself
  global_batch_size: 256
  tokenizer:
    type: ${oc.select:prepared.tokenizer,bigcode/starcoder2-tokenizer}
  data:
    fim:
      fragment_rate: 0.5
      split_sample: <file_sep>
      no_prefix: <repo_name>
