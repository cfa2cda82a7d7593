"""Runs what scripts/install_servers.sh installs: llama.cpp, Ollama and transformers 5."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

from tests.support.training import ROOT


def installed(name):
    folder = ROOT / ".stacks" / name
    assert (folder / "recipe").is_file(), "Run scripts/install_servers.sh."
    return folder


def with_transformers_5(*arguments):
    """The standard output of a Python command line."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (installed("transformers5"), ROOT)))}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def ask(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


@contextmanager
def running(command, ready_url, log, variables=None):
    """A server's process, once `ready_url` answers."""
    with log.open("wb") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (variables or {}))
    try:
        while True:
            assert server.poll() is None, log.read_text(errors="replace")[-3000:]
            with suppress(OSError):
                ask(ready_url)
                break
            time.sleep(0.1)
        yield
    finally:
        server.terminate()
        server.wait()
