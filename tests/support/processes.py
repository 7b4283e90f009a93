"""Starting and killing real processes."""

import os
import signal
import subprocess
import sys
import time

TIMEOUT = 240


def start(*arguments, ranks=1, cwd=None):
    launcher = f"-m torch.distributed.run --nproc-per-node {ranks} --local-addr 127.0.0.1"
    launcher += " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    return subprocess.Popen(
        [sys.executable, *(launcher.split() if ranks > 1 else ()), *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": _loopback()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell makes its background jobs ignore Ctrl-C, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def _loopback():
    return "lo0" if sys.platform == "darwin" else "lo"


def finish(process, succeeds=True):
    try:
        output = process.communicate(timeout=TIMEOUT)[0]
    finally:
        process.terminate()
    assert (process.returncode == 0) == succeeds, output
    return output


def wait_until(condition, process):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.001)
