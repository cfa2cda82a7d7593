# @package _global_
# "???" leaves a value in your own block alone, yet lets model.data.fim.KEY=VALUE work where you have none.
# What is still "???" when the job starts takes its default.
model:
  data:
    allow_changed_resume: ???
    fim:
      rate: ???
      spm_rate: ???
      split_sample: ???
      fragment_rate: ???
      no_prefix: ???
      extra_tokens:
        prefix: ???
        middle: ???
        suffix: ???
        pad: ???
        eod: ???
      format: ???
      spans: ???
      max_middle_chars: ???
      language: ???
      loss: ???
      validation_rate: ???
      members: ???
