"""What planning a step costs and wastes, simulated in one process."""

import pickle
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.random_models import random_source, shaped_like
from megatron_grpo.batching.headers import GroupHeader, Rollouts, describe
from megatron_grpo.batching.packing import TokenSplit, pack, pack_all
from megatron_grpo.batching.planner import Plan
from megatron_grpo.config import Config, parse_config
from megatron_grpo.learner.dealing import address_rows, planner_for
from megatron_grpo.learner.update_batch import CreditedRollouts, plan_update
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.records import LOGPROBS, Episode, Group, Row, Score
from tests.support.plans import LARGE_CASES, LARGE_PLANNER, imbalance, long_tailed, rows_of


def balance() -> Iterator[dict[str, Any]]:
    """8,192 long-tailed sequences on DP 256, at worst over five seeds."""
    for share in (True, False):
        for group_size, spread in LARGE_CASES:
            seconds, excess = [], []
            for tree in (long_tailed(seed, group_size, spread, share) for seed in range(5)):
                start = time.perf_counter()
                plan = LARGE_PLANNER.plan(tree)
                seconds.append(time.perf_counter() - start)
                excess.append(imbalance(LARGE_PLANNER, tree, plan))
            case = {"share_prompts": share, "group": group_size, "σ": spread}
            yield case | {"seconds": max(seconds), "busiest rank ÷ bound": max(excess)}


def trees() -> Iterator[dict[str, Any]]:
    """64 groups of 8 episodes of 1 to 5 turns, with a row for each turn."""
    for system in (200, 1000, 4000):
        groups = _dialogues(system)
        rows = rows_of(groups)
        distinct, unmerged = pack(rows, True, TokenSplit()).computed, sum(len(row.fed_ids()) for row in rows.values())
        for budget, ranks in ((4096, 1), (8192, 8), (16384, 1), (16384, 8), (32768, 8)):
            config = _config(budget)
            plan = _plan([describe(group, config) for group in groups], config, ranks)
            packed = [pack_all(batches, rows, True, TokenSplit()) for batches in plan]
            computed = [sum(batch.computed for batch in batches) for batches in packed]
            yield {"system prompt": system, "budget": budget, "DP": ranks} | {
                "computed ÷ distinct": sum(computed) / distinct,
                "busiest rank ÷ mean": max(computed) * ranks / sum(computed),
                "micro-batches": sum(map(len, plan)),
                "unmerged ÷ distinct": unmerged / distinct,
            }


def traffic() -> Iterator[dict[str, Any]]:
    """8,192 samples of 16,384 tokens on DP 64. The busiest rank's messages are pickled as they would be sent."""
    ranks, prompt, length, config = 64, 512, 16384 - 512, _config(32768)
    generator = np.random.default_rng(0)
    pool = generator.integers(150_000, size=1 << 20, dtype=np.int32)

    def ids(count: int) -> np.ndarray:
        start = generator.integers(len(pool) - count)
        return pool[start : start + count]

    def episode(prompt_ids: np.ndarray) -> Episode:
        row = Row(
            prompt_ids, ids(length), np.ones(length, bool), {LOGPROBS: ids(length).view(np.float32)}, {}, "length", 0
        )
        return Episode((row,), Score(reward := generator.random(), {"accuracy": reward}))

    for size in (8, 16):
        groups = [tuple(map(episode, [ids(prompt)] * size)) for _ in range(8192 // size)]
        headers = [describe(group, config) for group in groups]
        start = time.perf_counter()
        plan = _plan(headers, config, ranks)
        seconds = time.perf_counter() - start
        busiest = max(range(ranks), key=lambda rank: sum(len(batch.branches) for batch in plan[rank]))
        received = 0
        for leader in range(ranks):
            held = {index: groups[index] for index in range(leader, len(groups), ranks)}
            received += len(pickle.dumps([headers[index] for index in held]))
            received += len(pickle.dumps(address_rows(Rollouts(headers, held), plan)[busiest]))
        share = len(groups) * (4 * prompt + 9 * size * length) / ranks  # an id, a log-prob and a mask for each token
        yield {
            "group": size,
            "planning seconds": seconds,
            "MiB received": received / 2**20,
            "÷ share": received / share,
        }


def _plan(headers: list[GroupHeader], config: Config, ranks: int) -> Plan:
    rollouts, model = Rollouts(headers, {}), random_source(shaped_like("Qwen3-8B")).architecture
    planner = planner_for(headers, config, model, Layout(data=ranks))
    return plan_update(CreditedRollouts(rollouts, torch.ones(len(rollouts.episodes))), config, planner)[0]


def _config(budget: int) -> Config:
    values = {"output_dir": "unused", "model": {"path": "unused"}, "rollout": {"replay_path": "unused"}}
    return parse_config(values | {"train": {"micro_batch_tokens": budget}})


def _dialogues(system_tokens: int) -> list[Group]:
    draw = random.Random(0)

    def ids(least: int, most: int) -> list[int]:
        return draw.choices(range(150_000), k=draw.randint(least, most))

    def episode(context: list[int]) -> Episode:
        rows = []
        for _ in range(draw.randint(1, 5)):
            reply = ids(50, 400)
            rows.append(Row.from_ids(context, reply))
            context = context + reply + ids(20, 200)
        return Episode(tuple(rows), Score(draw.random()))

    system = ids(system_tokens, system_tokens)
    return [tuple(map(episode, [system + ids(50, 150)] * 8)) for _ in range(64)]
