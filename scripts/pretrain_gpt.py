#!/usr/bin/env python
"""Megatron-LM's GPT pretraining with nemo-fim's dataset. Takes its usual arguments and the --fim-* flags."""

from nemo_fim.hosts.megatron_lm import main

if __name__ == "__main__":
    main()
