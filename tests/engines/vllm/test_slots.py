"""Which server gets a request, and when, simulated at sizes that stand-in servers could not hold."""

import asyncio
import random
from collections import Counter

import pytest

from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.engines.vllm.slots import MAX_IMBALANCE, RequestSlots

SYSTEM = [7] * 200


class Cluster:
    def __init__(self, servers, limit, leaders=1):
        self.servers = [Server(str(index), timeout=1) for index in range(servers)]
        self.leaders = [RequestSlots(self.servers, limit, index, leaders) for index in range(leaders)]
        self.running = {server: [] for server in self.servers}  # an event for each request, which ends it
        self.sent = []  # (prompt, server)
        self.tasks = []

    async def send(self, prompts, leader=0):
        self.tasks += [asyncio.create_task(self._request(self.leaders[leader], prompt)) for prompt in prompts]
        await settle()

    async def finish(self, server, count):
        for _ in range(min(count, len(running := self.running[server]))):
            running.pop(random.randrange(len(running))).set()
        await settle()

    def loads(self):
        return [len(running) for running in self.running.values()]

    def servers_of(self, prompt):
        return {server for each, server in self.sent if each == prompt}

    async def _request(self, slots, prompt):
        async with slots.take(prompt) as server:
            self.sent.append((prompt, server))
            self.running[server].append(done := asyncio.Event())
            await done.wait()


async def settle():
    for _ in range(3):
        await asyncio.sleep(0)


def groups(numbers, size=8):
    return [[7, 7, number] for number in numbers for _ in range(size)]


@pytest.mark.parametrize(("leaders", "servers"), [(1, 4), (2, 8), (3, 2), (7, 3), (16, 4), (64, 8), (128, 4)])
def test_leaders_together_keep_each_server_near_its_limit(leaders, servers):
    async def run():
        random.seed(0)
        cluster, limit = Cluster(servers, 128, leaders), 128
        each = servers * limit // leaders // 2 + 4  # groups: four times the slots, and some
        for leader in range(leaders):
            await cluster.send(groups(range(leader * each, (leader + 1) * each)), leader)
        for _ in range(20):
            assert sum(cluster.loads()) >= 0.97 * servers * limit
            # Here all leaders begin their groups at one moment, and so crowd the server that has just finished some.
            assert all(0.75 * limit <= load <= 1.5 * limit for load in cluster.loads()), cluster.loads()
            for server in cluster.servers:
                await cluster.finish(server, len(cluster.running[server]) // 8)
        assert max(Counter(prompt[-1] for prompt, _ in {(tuple(p), s) for p, s in cluster.sent}).values()) == 1

    asyncio.run(run())


@pytest.mark.parametrize("leaders", [1, 4])
def test_a_slow_server_gets_fewer(leaders):
    async def run():
        cluster = Cluster(2, 64, leaders)
        slow, fast = cluster.servers
        for leader in range(leaders):
            await cluster.send(groups(range(leader * 1000, leader * 1000 + 200 // leaders)), leader)
        for _ in range(25):
            await cluster.finish(slow, len(cluster.running[slow]) // 8)
            await cluster.finish(fast, len(cluster.running[fast]) // 2)
        counts = Counter(server for _, server in cluster.sent)
        assert counts[fast] > 2 * counts[slow]

    asyncio.run(run())


def test_a_next_turn_follows_its_first_and_a_shared_system_prompt_attracts_nothing():
    async def run():
        cluster, prompts = Cluster(4, 64), [[*SYSTEM, number] for number in range(8)]
        await cluster.send(prompts)
        assert cluster.loads() == [2] * 4
        await cluster.finish(cluster.servers[0], 2)  # which makes it the idlest
        for prompt in prompts:
            for turn in ([*prompt, 1, 2], [*prompt, 1, 2, 3]):
                await cluster.send([turn])
                assert cluster.servers_of(turn) == cluster.servers_of(prompt)

    asyncio.run(run())


def test_a_prompt_that_all_equal_or_extend_does_not_leave_servers_idle():
    async def run():
        cluster = Cluster(4, 512)
        await cluster.send([SYSTEM] + [[*SYSTEM, number] for number in range(4 * MAX_IMBALANCE)])
        await cluster.send([SYSTEM] * 4 * MAX_IMBALANCE)
        assert max(cluster.loads()) - min(cluster.loads()) <= MAX_IMBALANCE

    asyncio.run(run())


def test_a_cancelled_request_keeps_no_slot_even_if_it_had_just_been_granted_one():
    async def run():
        cluster = Cluster(1, 1)
        await cluster.send([[1], [2], [3], [4]])
        cluster.tasks[2].cancel()
        cluster.running[cluster.servers[0]].pop().set()
        await asyncio.sleep(0)
        cluster.tasks[1].cancel()
        await settle()
        assert [prompt for prompt, _ in cluster.sent] == [[1], [4]]

    asyncio.run(run())
