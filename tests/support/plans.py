"""Rows to plan and to pack, and the balance of a plan."""

import random

import numpy as np
from hypothesis import strategies as st

from megatron_grpo.batching.bundles import Bundler
from megatron_grpo.batching.order import prefixes_of
from megatron_grpo.batching.planner import Planner
from megatron_grpo.batching.tree import Branch, RowId, Tree
from megatron_grpo.records import Episode, Row, Score


def row(prompt, completion, mask=None):
    mask = np.ones(len(completion), bool) if mask is None else np.array(mask, bool)
    return Row(np.array(prompt, np.int32), np.array(completion, np.int32), mask)


# Of two tokens only, so that rows fork at any depth, repeat each other and end inside each other.
tokens = st.lists(st.integers(0, 1), min_size=1, max_size=12)
episodes = st.lists(st.builds(row, tokens, tokens), min_size=1, max_size=3).map(lambda r: Episode(tuple(r), Score(0.0)))


def groups_of(shape):
    """From (prompt length, completion lengths). No token comes twice."""
    numbers = iter(range(10**6))

    def ids(count):
        return [next(numbers) for _ in range(count)]

    prompts = [ids(prompt) for prompt, _ in shape]
    return [
        tuple(Episode((row(prompt, ids(length)),), Score(0.0)) for length in lengths)
        for prompt, (_, lengths) in zip(prompts, shape, strict=True)
    ]


def rows_of(groups):
    episodes = [episode for group in groups for episode in group]
    return {RowId(e, r): row for e, episode in enumerate(episodes) for r, row in enumerate(episode.rows)}


def long_tailed(seed, group_size, spread, share):
    draw, branches, shared = random.Random(seed), [], []
    for _ in range(8192 // group_size):
        difficulty = draw.gauss(6.5, spread / 2)
        lengths = [min(32_000, int(draw.lognormvariate(difficulty, spread))) for _ in range(group_size)]
        prompt = int(draw.lognormvariate(5, 0.6)) + 1
        for index, tokens in enumerate(prompt + length for length in lengths):
            branches.append(Branch(len(branches), (0,), tokens, tokens**2, tokens))
            shared.append(prompt if index and share else 0)
    return Tree(branches, np.array(shared))


LARGE_CASES = [(8, 0.6), (8, 1.2), (16, 0.8), (32, 0.7)]
LARGE_PLANNER = Planner(Bundler(16_384, 2000), 256, attention_break_even=23_000.0)  # as for Qwen3-8B


def imbalance(planner, tree, plan):
    """The busiest rank's cost over a bound that no plan can beat."""

    def cost(branches):
        part = tree.select(branch.episode for branch in branches)
        squares = sum(branch.squares for branch in branches) - (part.shared**2).sum()
        return part.tokens + squares / 2 / planner.attention_break_even

    def load(batches):
        """A held prefix counts once, where each of its readers' costs has it."""
        total = sum(cost(batch.branches) for batch in batches if batch.branches and not batch.is_held)
        for index in (index for index, batch in enumerate(batches) if batch.is_held):
            readers = [each for each, held in zip(batches, prefixes_of(batches), strict=True) if index in held]
            total -= (sum(bool(each.branches) and not each.is_held for each in readers) - 1) * batches[index].cost
        return total

    busiest = max(map(load, plan))
    return busiest / max(cost(tree.branches) / planner.ranks, *(cost([branch]) for branch in tree.branches))
