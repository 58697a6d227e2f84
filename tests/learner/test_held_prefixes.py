"""A prefix that stays while several micro-batches read it gives the float64 update, in every kind of layer."""

import functools
import random

import pytest
import torch

from megatron_grpo.batching.packing import TokenSplit, pack
from megatron_grpo.verify.subject import trained_rows
from tests.support import oracle
from tests.support.layouts import (
    BUCKET_BYTES,
    LIMIT,
    OVERLAPPED,
    as_groups,
    collect,
    credited_records,
    named,
    on_layout,
    train_steps,
)
from tests.support.recorded import merged, replay_config
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_SMALL

BUDGET = 24


def _records():
    """Prefixes within prefixes, one shorter than a convolution; shared loss tokens; a row that is all held; and a chat
    that drops its thinking, whose rows leave its prefix one after another."""
    draw = random.Random(0)

    def ids(count):
        return [draw.randrange(261) for _ in range(count)]

    system, opening, records = ids(9), ids(5), []

    def add(group, episode, prompt, completion):
        record = {"step": 1, "group": group, "episode": episode, "prompt_ids": prompt, "completion_ids": completion}
        records.append(record | {"reward": random.Random(10 * group + episode).random()})

    for group, prompt in enumerate((system + ids(2), system + ids(11))):
        for episode, length in enumerate((9, 10, 7, 12, 8, 1)):
            add(group, episode, prompt, (opening if episode < 3 else []) + ids(length))
    context = ids(14)
    add(2, 1, context, ids(4))
    for _ in range(7):
        add(2, 0, context, ids(6))
        context = context + ids(2)
    return records


RECORDS = _records()
DENSE = [("qwen3", {}), ("gemma4_text", {}), ("qwen3_5_text", {})]
SPARSE = [("deepseek_v3", {}), ("gpt_oss", {}), ("qwen3_5_moe_text", {})]


@functools.cache
def expected(folder, **algorithm):
    return oracle.train_step(oracle.load(folder), None, RECORDS, algorithm)[0][1]


def _compute(build, configs):
    results = []
    for learner in map(build, configs):
        (part,) = learner.prepare(credited_records(learner, RECORDS), always_holds=True)
        learner.backward(part)
        gradients = collect(learner.policy.gradients([0], BUCKET_BYTES))
        # A pass without gradients takes the same turns, and must find the same log-probs.
        for logprobs, tokens in zip(learner.policy.logprobs(part.batches), part.tokens, strict=True):
            torch.testing.assert_close(logprobs, tokens.old)
        held = [batch for batch in part.batches if batch.is_held and batch.computed]
        results.append((gradients, part.computed_tokens, [(batch.depth, len(batch.exits)) for batch in held]))
    return results


def assert_held_prefixes_match(folders, sections):
    configs = []
    for folder in folders:
        algorithm = {"entropy_coef": 0.01, "router_aux_coef": 0.1 * bool(oracle.expert_blocks(oracle.load(folder)))}
        configs.append(
            merged(replay_config(folder, train={"micro_batch_tokens": BUDGET}, algorithm=algorithm), sections)
        )
    results = on_layout(configs[0], _compute, configs)
    for config, by_rank in zip(configs, zip(*results, strict=True), strict=True):
        folder = config["model"]["path"]
        error, name = oracle.worst_error(by_rank[0][0], expected(folder, **config["algorithm"]))
        # transformers runs the delta rule in float32 whatever the dtype, which alone costs it 1e-5.
        assert error < (3 * LIMIT if "qwen3_5" in folder else LIMIT), (folder, name)
        depths, exits = zip(*(each for _, _, held in by_rank for each in held), strict=True)
        assert max(depths) > 0
        assert max(exits) > 1 or config["algorithm"].get("objective") == "gspo"
    return results[0][0][1]


def test_each_token_is_computed_once(tiny_model):
    folders = [
        tiny_model(family, **overrides) for family, overrides in [*DENSE, *SPARSE, ("gemma4_text", GEMMA4_SMALL)]
    ]
    distinct = pack(trained_rows(as_groups(RECORDS)), True, TokenSplit()).computed
    assert assert_held_prefixes_match(folders, {}) == distinct


TP = {"tensor": 2, "sequence": True}
CASES = [
    {"parallel": TP | {"pipeline": 2}, "train": {"recompute": "full"}},
    {"parallel": {"expert": 2, **OVERLAPPED}},
    {"parallel": {"context": 2}, "train": {"recompute": "offload", "tile_tokens": 4}},
    {"train": {"recompute": "offload", "tile_tokens": 5}},
    {"train": {"recompute": "selective"}, "algorithm": {"objective": "gspo"}},
    {"parallel": {"tensor": 2}},
    {"parallel": {"pipeline": 2, "virtual_pipeline": 2}},
    {"parallel": {"pipeline": 2, "data": 2, **OVERLAPPED}},
    {"parallel": {"pipeline": 2, "virtual_pipeline": 2, "expert": 2, **OVERLAPPED}, "train": {"recompute": "full"}},
    {"parallel": {"data": 3}},
    {"parallel": {"context": 2}, "train": {"recompute": "selective"}},
    {"parallel": TP | {"context": 2, "expert": 2}},
    {"parallel": TP | {"expert_tensor": 1, "expert": 4}, "train": {"recompute": "full", "tile_tokens": 4}},
]


@pytest.mark.parametrize("sections", swept_after(3, CASES), ids=named)
def test_at_each_kind_of_parallelism(tiny_model, sections):
    parallel = sections.get("parallel", {})
    models = SPARSE * ("tensor" not in parallel or "sequence" in parallel)
    if "expert" not in parallel:
        models = models + DENSE + [("gemma4_text", GEMMA4_SMALL)] * ("pipeline" not in parallel)
    assert_held_prefixes_match([tiny_model(family, **overrides) for family, overrides in models], sections)


def test_overlapped_steps_that_end_on_a_held_prefix_or_on_none(tiny_model):
    """Megatron learns from the first step how often each gradient arrives in a step's last backward pass."""
    config = replay_config(tiny_model("qwen3"), train={"micro_batch_tokens": BUDGET}, optimizer={"lr": 0.0})
    held = [record for record in RECORDS if record["group"] == 1]
    unshared = [record | {"prompt_ids": record["completion_ids"]} for record in held[3:]]
    model = oracle.load(tiny_model("qwen3"))
    for steps in ([held, unshared], [unshared, held]):
        (result,) = train_steps([merged(config, {"parallel": {"data": 2, **OVERLAPPED}})], steps)
        for records, gradients in zip(steps, result["gradients"], strict=True):
            assert oracle.worst_error(gradients, oracle.train_step(model, None, records, {})[0][1])[0] < LIMIT
