import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.every_jax


def test_two_processes_on_loopback(cpu_module):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharding.process", str(port), str(number)],
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for number in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for number, output in enumerate(outputs):
        assert f"process {number} of 2 agrees" in output, output
