#!/usr/bin/env python
"""Takes the arguments of NeMo's script of this name, and trains with nemo-fim's dataset when add_fim is true."""

from nemo_fim.hosts.nemo.train import main

if __name__ == "__main__":
    main()
