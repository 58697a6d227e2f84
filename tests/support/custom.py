"""Functions as a user would write them, loaded by import path."""

import asyncio
from pathlib import Path


def bounded_sequence_ratio(logprobs, old_logprobs, advantages):
    return -advantages * (logprobs - old_logprobs).mean().tanh()


def rank_advantages(rewards):
    return [group.argsort().argsort() - (len(group) - 1) / 2 for group in rewards]


def wrong_shape(**arguments):
    return [1.0]


def high_tokens(completion_ids, **columns):
    """Varies inside almost every group of a random model."""
    return [sum(token > 130 for token in ids) / len(ids) for ids in completion_ids]


def varied_unless_flat(completion_ids, flat, **columns):
    return [1.0 if is_flat else sum(ids) / 1000 for ids, is_flat in zip(completion_ids, flat, strict=True)]


def raises_if_flat(completion_ids, flat):
    return always_raises() if flat[0] else varied_unless_flat(completion_ids, flat)


async def held_up(completion_ids, prompts, row, until, lines=0):
    """The prompt of one row is not scored until the file `until` has so many lines."""
    if prompts[0].endswith(f"row {row}"):
        while not Path(until).exists() or Path(until).read_text().count("\n") < lines:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.5)
    return high_tokens(completion_ids)


def always_one(completions):
    return [1] * len(completions)


def always_none(completions):
    return [None] * len(completions)


def always_raises(**columns):
    raise ValueError("no grader today")


def raw_rewards(rewards):
    return rewards


def minus_ones(rewards):
    return [group * 0 - 1 for group in rewards]
