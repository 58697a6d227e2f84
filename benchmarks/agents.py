"""What episodes cost beside the model, which is a script here: processes, bookkeeping and the drawing of prompts."""

import asyncio
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from megatron_grpo.agents.endpoint.chat_completions import ChatCompletions
from megatron_grpo.agents.endpoint.request import RequestError
from megatron_grpo.data.sampler import Mixture
from megatron_grpo.records import Completion, Request
from tests.support.agents.stage import Script, Stage, call, staged

_ASKS_ONCE = """
import openai{more}

def solve(base_url, api_key, model):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    client.chat.completions.create(model=model, messages=[{{"role": "user", "content": "Go."}}])
    return 1
"""
_IMPORTS = {
    "openai": "",
    "openai, torch and smolagents": ", torch, smolagents",
    "openai, and a corpus of 100,000 lines": "\nCORPUS = [f'line {number} ' * 20 for number in range(100_000)]",
}
_LOOPS = """
import json, urllib.request

def add(a: int) -> int:
    '''Add one.

    Args:
        a: The number.
    '''
    return a + 1

def solve(base_url, api_key):
    messages, tools = [{"role": "user", "content": "Go."}], [{"type": "function", "function": {"name": "add"}}]
    while True:
        body = json.dumps({"messages": messages, "tools": tools}).encode()
        request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": api_key})
        try:
            reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]
        except urllib.error.HTTPError:
            return 1
        messages += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "2"}]
"""


def agents(rounds: int) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for imports, more in _IMPORTS.items():
            (folder / "asks.py").write_text(_ASKS_ONCE.format(more=more))
            yield {"work": f"256 episodes of one call; imports {imports}", **_start(folder, rounds)}
        (folder / "loops.py").write_text(_LOOPS)
        kinds = {"tools": {"tools": [f"{folder}/loops.py:add"]}, "a function": {"function": f"{folder}/loops.py:solve"}}
        for kind, agent in kinds.items():
            for turns in (8, 80, 800):
                yield {"work": f"{turns} turns with {kind}", **_turns(folder, agent | {"max_turns": turns})}
    body, started = json.dumps({"messages": [{}] * 1_500_000}).encode(), time.perf_counter()
    try:
        ChatCompletions().read(body)
    except RequestError:
        yield {"work": "refusing 6 MB of invalid messages", "seconds": time.perf_counter() - started}
    for sources in (10, 100, 1000):
        mixture, started = Mixture({f"s{n}": 1 / (1 + n) for n in range(sources)}), time.perf_counter()
        assert len({mixture.turn(draw) for draw in range(10_000, 10_512)}) == 512
        yield {"work": f"512 draws from {sources} sources", "seconds": time.perf_counter() - started}


def _start(folder: Path, rounds: int) -> dict[str, Any]:
    started = time.perf_counter()
    with staged(folder, {"function": f"{folder}/asks.py:solve"}) as stage:
        opened, seconds = time.perf_counter(), []
        for _ in range(1 + rounds):
            began = time.perf_counter()
            attempts = stage.play_all(stage.episode(Script(stage.codec, "Yes.")) for _ in range(256))
            seconds.append(time.perf_counter() - began)
            assert all(attempt.reward == 1 for attempt in attempts)
        children = psutil.Process().children(recursive=True)
        return {
            "seconds": seconds[0],
            "set-up s": opened - started,
            "later steps s": min(seconds[1:]),
            "processes": len(children),
            "GiB": sum(child.memory_full_info().pss for child in children) / 2**30,
        }


def _turns(folder: Path, agent: dict[str, Any]) -> dict[str, Any]:
    settings = {"rewards": [{"function": "tests.support.agents.programs:roles"}], "template": "qwen3"}
    with staged(folder, agent, **settings, context=200_000) as stage:
        ids = Script(stage.codec).encode("<think>\nHm.\n</think>\n\n" + call("add", '{"a": 1}') + "<|im_end|>")

        async def sample(_: Request) -> Completion:
            return Completion(ids, [0.0] * len(ids), "stop", [0] * len(ids))

        stage.play("Done.")  # starts the process, whatever the episode comes to
        started = time.perf_counter()
        attempt, pause = stage.loop.run(_with_longest_pause(stage, sample))
        assert (attempt.counts.turns, len(attempt.rows), attempt.failures) == (agent["max_turns"], 1, {})
        return {"seconds": time.perf_counter() - started, "longest pause ms": 1000 * pause}


async def _with_longest_pause(stage: Stage, sample: Any) -> tuple[Any, float]:
    """For which the episode held the loop that all episodes share."""
    episode, longest = asyncio.ensure_future(stage.episode(sample)), 0.0
    while not episode.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before)
    return episode.result(), longest
