"""Tools, environments and rewards, as users write them for TRL and SkyRL-gym."""

import asyncio
import os
import random
import signal
import subprocess
import threading
import time
from datetime import date


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str) -> str:
    """Repeat a text.

    Args:
        text: The text.
    """
    await asyncio.sleep(600 if text == "hang" else 0)
    return text


def misbehave(how: str) -> str:
    """Do something that a tool should not.

    Args:
        how: What.
    """
    if how == "raise":
        raise KeyError("lost")
    if how == "exit":
        raise SystemExit(3)
    if how == "crash":
        os._exit(9)
    if how == "fork":
        if child := os.fork():
            os.waitpid(child, 0)
        return "parent" if child else "child"
    if how == "leave":
        return str(subprocess.Popen(["sleep", "600"]).pid)
    if how == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    while how == "loop":
        try:  # noqa: SIM105
            time.sleep(0.01)
        except Exception:
            pass
    return {"flood": "x" * 6_000_000, "surrogate": "a\ud800b", "random": random.random(), "pid": os.getpid()}[how]


def query() -> list:
    """Read the table."""
    return [("ash", date(2020, 1, 2))]


def rows_seen(completions, **kwargs):
    return [messages[1]["content"] == query() for messages in completions]


def undocumented(a):
    return a


class Counter:
    def __init__(self, step=1):
        self.step, self.value, self.lock = step, 0, threading.Lock()

    def reset(self, target, **kwargs):
        self.target = int(target)
        return f" Reach {target}."

    async def increment(self) -> int:
        """Add to the counter."""
        self.value += self.step
        return self.value

    def freeze(self) -> None:
        """Stop the process."""
        misbehave("freeze")

    def get_reward(self):
        return float(self.value == self.target)

    @property
    def never_read(self):
        raise AssertionError

    def _private(self):
        pass


class Unscored:
    def reset(self):
        pass


class Nagging:
    """In SkyRL-gym's form. Any model gets several turns out of it."""

    def __init__(self, env_config, extras):
        self.turns, self.remark = 0, env_config.remark

    def init(self, prompt):
        return prompt, {}

    def step(self, action):
        self.turns += 1
        reward = sum(map(ord, action)) % 7 / 7
        return {"observations": [{"role": "user", "content": self.remark}], "reward": reward, "done": reward > 0.7}


def counted(environments):
    return [environment.value for environment in environments]


def roles(completions, **kwargs):
    return [sum(message["role"] == "tool" for message in messages) for messages in completions]
