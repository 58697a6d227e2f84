"""Two machines: network namespaces that reach each other only through a veth pair."""

import os
import re
import signal
import subprocess

import psutil
import pytest

from tests.support.cluster.namespace import LAUNCH, PATIENCE, namespace, wait_for

pytestmark = pytest.mark.cluster


@pytest.fixture
def machines():
    with namespace() as first, namespace() as second:
        # From the first's network, but with our process ids, which name the second.
        pair = f"ip link add wire type veth peer name wire netns {second.pid}"
        subprocess.run(["nsenter", f"--target={first.pid}", "--net", *pair.split()], check=True)
        for number, machine in enumerate((first, second), 1):
            machine.run("ip", "addr", "add", f"192.0.2.{number}/24", "dev", "wire")
            machine.run("ip", "link", "set", "wire", "up")
            machine.environment["GLOO_SOCKET_IFNAME"] = "wire"
        yield first, second


class Nodes:
    def __init__(self, machines, run):
        self._logs = [run.folder / f"node-{rank}.log" for rank in range(2)]
        shared = {"NODES": 2, "MASTER_ADDR": "192.0.2.1", "RANKS_PER_NODE": 1}
        self.processes = [
            machine.start(self._logs[rank], LAUNCH / "multi_node.sh", run.config, NODE_RANK=rank, **shared)
            for rank, machine in enumerate(machines)
        ]

    def logs(self):
        return [log.read_text() for log in self._logs]

    def exit_codes(self):
        return [process.wait(PATIENCE) for process in self.processes]


def test_a_killed_rank_ends_both_nodes_and_the_resumed_run_equals_one_node(machines, run, one_node_results):
    run.hold(step=3)
    nodes = Nodes(machines, run)
    wait_for(lambda: run.is_held() or any(process.poll() is not None for process in nodes.processes), nodes.logs)
    assert run.is_held(), nodes.logs()
    (torchrun,) = psutil.Process(nodes.processes[1].pid).children()
    (rank,) = torchrun.children()
    assert rank.environ()["RANK"] == "1"
    os.kill(rank.pid, signal.SIGKILL)
    run.release()
    assert nodes.exit_codes() == [1, 1]
    first, second = nodes.logs()
    assert "error: rank 1 died or froze in " in first
    assert re.search(r"rank +: 1 .*\n +exitcode +: -9", second), second

    nodes = Nodes(machines, run)
    assert nodes.exit_codes() == [0, 0], nodes.logs()
    assert run.results() == one_node_results
