"""The handle on a process of the user's code, through both of its users."""

import asyncio
import socket
from contextlib import closing

import pytest

from megatron_grpo.agents.processes.pool import Processes
from megatron_grpo.config.sections.agent import AgentConfig
from tests.support.rewards.scoring import group, reward, start, totals

TIMEOUT_AT_IMPORT = "import socket\nsocket.setdefaulttimeout(0.001)\n"


@pytest.fixture
def default_timeout():
    """A script sets it for its downloads, and new sockets are then non-blocking."""
    socket.setdefaulttimeout(30)
    yield
    socket.setdefaulttimeout(None)


def test_rewards_run_under_the_scripts_default_timeout(default_timeout):
    with start(reward("runs_its_own_loop")) as scorer:
        assert totals(scorer, group()) == [[1, 1]]


def test_agents_run_under_it_and_under_that_of_a_shared_module(default_timeout, tmp_path, monkeypatch):
    (tmp_path / "impatient.py").write_text(TIMEOUT_AT_IMPORT)
    (tmp_path / "agent.py").write_text("import impatient\ndef solve(base_url): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = AgentConfig(function=f"{tmp_path}/agent.py:solve", preload=["impatient"])

    async def ask_after_a_pause(processes):
        description = await processes.prepare()
        async with processes.for_episode(closing_seconds=30) as process:
            await asyncio.sleep(0.2)
            assert await process.ask("describe", seconds=30) == description

    with closing(Processes(config, warns=False)) as processes:
        asyncio.run(ask_after_a_pause(processes))
