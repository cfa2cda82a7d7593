# @package _global_
# What every +fim=NAME does: it turns FIM on, with nemo-fim's dataset.
hydra:
  callbacks:
    nemo_fim:
      _target_: nemo_fim.hosts.nemo.callbacks.UseFIMDataset
model:
  data:
    add_fim: true
