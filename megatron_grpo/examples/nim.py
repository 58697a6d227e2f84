"""The game of `megatron-grpo train self_play`: players take 1 or 2 stones in turn, and the last stone wins."""

import itertools
from typing import Any

import aiohttp

_RULES = "Take 1 or 2 stones."
_QUESTION = "Take 1 or 2 of {}"
_EXAMPLES = [(9, "2"), (8, "1")]  # they show only the form of a move


async def play(base_url: str, api_key: str, model: str, stones: int, is_evaluation: bool) -> dict[str, Any]:
    """The model plays both sides. In an evaluation, the second player is perfect instead."""
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as session:
        for player, other in itertools.cycle([("first", "second"), ("second", "first")]):
            if is_evaluation and player == "second":
                move = stones % 3 or 1
            else:
                move = await _ask(session, base_url, f"{model}:{player}", stones)
            if not move:
                return {"roles": {player: 0, other: 1}, "illegal": 1}
            if (stones := stones - move) <= 0:
                break
    return {"roles": {player: 1, other: 0}, "illegal": 0}


async def _ask(session: aiohttp.ClientSession, base_url: str, model: str, stones: int) -> int:
    """The model's move, or 0 if its reply is none."""
    messages = [{"role": "system", "content": _RULES}]
    for pile, move in _EXAMPLES:
        messages += [{"role": "user", "content": _QUESTION.format(pile)}, {"role": "assistant", "content": move}]
    messages.append({"role": "user", "content": _QUESTION.format(stones)})
    async with session.post(f"{base_url}/chat/completions", json={"model": model, "messages": messages}) as response:
        reply = (await response.json())["choices"][0]["message"]["content"]
    return int(reply) if reply in ("1", "2") else 0
