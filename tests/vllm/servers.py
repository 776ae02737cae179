"""`vllm serve` with the plugin on, as a user starts it."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from tests.vllm.engines import ON_GPU

_SMALL = "--max-model-len 128 --max-num-seqs 2 --enforce-eager --kv-cache-memory-bytes 33554432"
_SMALL += " --gpu-memory-utilization 0.02"


@contextmanager
def serving(folder, options, log, launcher=(), env=None):
    vllm = os.path.join(os.path.dirname(sys.executable), "vllm")
    command = [*launcher, vllm, "serve", folder, *_SMALL.split(), *options.split()]
    env = os.environ | {"FP4GEMM_VLLM": "1"} | ({} if ON_GPU else {"TORCHDYNAMO_DISABLE": "1"}) | (env or {})
    with log.open("w") as file:
        server = psutil.Popen(command, env=env, stdout=file, stderr=subprocess.STDOUT)
    try:
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()
        print(log.read_text())


def wait_until_ready(servers, logs):
    """The first is the one that takes requests."""
    deadline = time.monotonic() + 600
    while "Application startup complete" not in logs[0].read_text():
        assert all(server.poll() is None for server in servers) and time.monotonic() < deadline
        time.sleep(0.2)
