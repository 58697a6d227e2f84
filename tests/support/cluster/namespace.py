"""A machine of the tests' own: a network that reaches nothing, and processes that all end with it."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT

LAUNCH = ROOT / "launch"
PATIENCE = 600
# With only 127.0.0.1, the resolver takes the machine to have no IPv4. The shell stays as the namespace's init.
_INIT = "hostname localhost && ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo ready && read -r _"


def wait_for(condition, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return result


class Namespace:
    def __init__(self, pid):
        self.pid = pid
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.environment = inherited | {"PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        self._started = []

    def _options(self, command, environment):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--pid", "--mount", f"--wd={ROOT}"]
        variables = self.environment | {name: str(value) for name, value in environment.items()}
        return {"args": [*enter, *map(str, command)], "env": variables, "stdin": subprocess.DEVNULL}

    def run(self, *command, check=True, **environment):
        result = subprocess.run(**self._options(command, environment), capture_output=True, text=True, timeout=PATIENCE)
        assert not (check and result.returncode), f"{command}: {result.stdout}{result.stderr}"
        return result

    def start(self, log, *command, **environment):
        with open(log, "w") as file:
            self._started.append(subprocess.Popen(**self._options(command, environment), stdout=file, stderr=file))
        return self._started[-1]

    def reap(self):
        for process in self._started:
            process.wait(PATIENCE)


@contextmanager
def namespace():
    """Its init ends when our pipe closes, so nothing outlives even a killed pytest."""
    command = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "bash", "-c", _INIT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "ready\n", "making namespaces needs root"
        machine = Namespace(int(Path(f"/proc/{holder.pid}/task/{holder.pid}/children").read_text()))
        try:
            yield machine
        finally:
            holder.stdin.close()
            machine.reap()
