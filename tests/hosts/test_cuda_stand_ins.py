import subprocess
import sys

import pytest

PROGRAM = """
import torch
from nemo_fim.hosts.cpu.cuda import stand_in_for_cuda
stand_in_for_cuda()
with torch.device("meta"):
    print(torch.empty(1).device, end=" ")
print(torch.empty(1, device="cuda").device)
"""


@pytest.mark.slow
def test_a_default_device_still_applies():
    """transformers 5 builds a model on the meta device. If that is ignored, RoPE's frequencies stay uninitialised."""
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "meta cpu"
