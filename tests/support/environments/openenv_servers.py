"""Real OpenEnv servers on loopback: two games of steps, and one with MCP tools."""

import base64
import random
import socket
import threading
from contextlib import contextmanager
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from fastmcp.utilities.types import Image
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

from tests.support.agents.seeing import file_of

RESETS, OPEN = [], set()  # the arguments of every reset, and the environments that were reset and not closed


class Recorded:
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def record(self, **arguments):
        RESETS.append(arguments)
        OPEN.add(self)

    def close(self):
        OPEN.discard(self)


class Guess(Action):
    number: int


class Saying(Action):
    message: str


class Move(Action):
    message: Literal["<", "P"]


class Hint(Observation):
    hint: str
    guesses: int = 0


class Guessing(Recorded, Environment):
    def reset(self, seed=None, secret=7):
        self.record(seed=seed)
        self.secret, self.guesses = secret, 0
        return Hint(hint="Guess my number.", metadata={"hidden": "the secret"})

    def step(self, action):
        if action.number < 0:
            raise ValueError("no negative numbers")
        self.guesses += 1
        won, hint = action.number == self.secret, "higher" if action.number < self.secret else "lower"
        return Hint(
            hint=hint, guesses=self.guesses, done=won, reward=1 if won else -0.25, metadata={"tries": self.guesses}
        )


class Echo(Recorded, Environment):
    """It ends after two steps, and rewards any text, so that a random model gets rewards that differ."""

    def reset(self, seed=None):
        self.record(seed=seed)
        self.steps = 0
        return Hint(hint=f"Say {random.Random(seed).randrange(10**6)}.")

    def step(self, action):
        self.steps += 1
        reward = sum(map(ord, action.message)) % 10 / 10
        return Hint(hint=f"[{action.message}]", done=self.steps == 2, reward=reward, metadata={"steps": self.steps})


class View(Observation):
    hint: str = "Look."
    screenshot: str


class Screen(Recorded, Environment):
    def reset(self, seed=None):
        return View(screenshot=base64.b64encode(file_of(24)).decode())

    def step(self, action):
        screenshot = f"data:image/png;base64,{base64.b64encode(file_of(32)).decode()}"
        return View(screenshot=screenshot, done=action.message == "Done.", reward=1)


class Safe(Recorded, MCPEnvironment):
    def __init__(self):
        server = FastMCP("safe")

        @server.tool
        def read_note() -> str:
            """Read the note."""
            return "The code is 42."

        @server.tool
        def unlock(code: int) -> str:
            """Try a code."""
            return "open" if code == 42 else "shut"

        @server.tool
        def peek() -> Image:
            """Look through the keyhole."""
            return Image(data=file_of(40), format="png")

        super().__init__(server)

    def reset(self, seed=None):
        self.record(seed=seed)
        return Observation(metadata={"task": "Open the safe."})

    def _step_impl(self, action, **_):
        raise TypeError("it has only tools")

    async def step_async(self, action, **settings):
        observation = await super().step_async(action, **settings)
        if getattr(action, "tool_name", None) == "unlock" and not observation.error:
            observation.done = action.arguments["code"] == 42
            observation.reward = 1.0 if observation.done else -0.5
        return observation


def dropping_each_connection(app):
    """After its first step."""

    async def serve(scope, receive, send):
        async def answer(message):
            await send(message)
            if "higher" in (message.get("text") or ""):
                await send({"type": "websocket.close"})

        await app(scope, receive, answer)

    return serve


@contextmanager
def serving():
    """Yields the address under which each server has its name. `echo` has room for one session, as is the default."""
    app, guessing = FastAPI(), create_app(Guessing, Guess, Hint)
    app.mount("/guessing", guessing)
    app.mount("/dropping", dropping_each_connection(create_app(Guessing, Guess, Hint, max_concurrent_envs=4)))
    app.mount("/echo", create_app(Echo, Saying, Hint))
    app.mount("/moves", create_app(Echo, Move, Hint))
    app.mount("/screen", create_app(Screen, Saying, View))
    app.mount("/safe", create_app(Safe, CallToolAction, CallToolObservation))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
