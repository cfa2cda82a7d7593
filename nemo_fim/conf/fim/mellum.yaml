# @package _global_
defaults:
  - /nemo_fim/keys@_global_
  - /nemo_fim/hook@_global_
model:
  data:
    fim_preset: mellum
