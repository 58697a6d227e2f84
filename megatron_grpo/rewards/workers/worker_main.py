"""The program inside a reward worker. It answers each (job, question) with (job, reply)."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

from megatron_grpo.errors import InputError
from megatron_grpo.rewards.workers.calling import Reward
from megatron_grpo.rewards.workers.calls import GroupInput, Rating, failed, timed_out
from megatron_grpo.usercode.process import SIGN_OF_LIFE

_TICK_SECONDS = 0.02


@dataclass
class _Call:
    job: int
    function: int
    group: GroupInput
    seconds: float
    spent: float = 0


def serve(connection: Connection) -> None:
    loop = asyncio.Runner()  # one loop for all calls: async clients are bound to theirs
    job, (configs, context) = connection.recv()
    rewards = {}
    for index, config in configs.items():
        try:
            rewards[index] = Reward(config, context, loop)
        except InputError as error:
            connection.send((job, f"rewards.{index}: {error}"))
            return
    connection.send((job, (os.getpid(), [reward.traits for reward in rewards.values()])))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            call = _receive(connection)
            if (reward := rewards[call.function]).traits.is_async:
                loop.run(_overlap(connection, rewards, call))
            else:
                connection.send((call.job, reward.score_now(call.group)))


async def _overlap(connection: Connection, rewards: dict[int, Reward], first: _Call) -> None:
    """Take further calls for as long as one is running. A call that runs out of time is cancelled alone."""
    calls: dict[asyncio.Task[list[Rating]], _Call] = {}
    new: _Call | None = first
    while new or calls:
        if new:
            calls[asyncio.create_task(rewards[new.function].score(new.group))] = new
        started = time.monotonic()
        await asyncio.wait(calls, timeout=0 if connection.poll() else _TICK_SECONDS, return_when="FIRST_COMPLETED")
        elapsed = time.monotonic() - started
        # A longer tick means that a call blocked the loop. We cannot tell which, so all share that time.
        spent = max(min(elapsed, 2 * _TICK_SECONDS), elapsed / len(calls))
        for task, call in list(calls.items()):
            call.spent += 0 if rewards[call.function].has_own_time_limit else spent
            if task.done() or call.spent >= call.seconds:
                ratings = failed(timed_out(call.seconds), call.group) if task.cancel() else task.result()
                connection.send((calls.pop(task).job, ratings))
        connection.send(SIGN_OF_LIFE)
        new = _receive(connection) if calls and connection.poll() else None
    await asyncio.sleep(0)  # lets a cancelled call begin to clean up


def _receive(connection: Connection) -> _Call:
    job, question = connection.recv()
    return _Call(job, *question)
