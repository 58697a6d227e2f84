"""Offloaded inputs and tiles of rows leave the update as it is, for every kind of layer and at every layout."""

import functools
import gc

import pytest
import torch

from megatron_grpo.backend import tiles
from megatron_grpo.backend.forest import Forest
from megatron_grpo.backend.held import HeldPrefix
from megatron_grpo.config import parse_config
from megatron_grpo.kernels.host_copies import HostCopy
from megatron_grpo.parallel import free_memory
from tests.support import oracle
from tests.support.adapters import EXPERTS, adapter_for
from tests.support.layouts import LIMIT, OVERLAPPED, _train, learners, named, on_layout
from tests.support.recorded import cut, dialogues, forgetful, merged, replay_config, skewed_records
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_EXPERTS, GEMMA4_SMALL

RECORDS = forgetful(cut(dialogues(groups=2)))
DENSE = [("llama", {"mlp_bias": True}), ("qwen3_5_text", {}), ("granite", {})]
SPARSE = [("deepseek_v3", {}), ("gpt_oss", {}), ("qwen3_5_moe_text", {}), ("gemma4_text", GEMMA4_EXPERTS)]
SPLIT = {"tensor": 2, "sequence": True}
SGD = {"name": "sgd", "lr": 0.05, "max_grad_norm": None}


def _train_and_watch(build, configs, steps):
    """Each result also has the sizes of the tiles that ran, and the host memory that was taken."""
    results, sizes, real = [], set(), tiles.TiledStep.tiles

    def watched(step, inputs):
        for rows, parts in real(step, inputs):
            sizes.add(len(parts[0]))
            yield rows, parts

    tiles.TiledStep.tiles = watched
    for config in configs:
        sizes.clear()
        learner = build(config)
        results.append(_train(learner, steps) | {"tiles": set(sizes), "host": learner.policy.host.size})
    return results


def trained(configs, steps):
    """For each config, each rank's result."""
    return list(zip(*on_layout(configs[0], _train_and_watch, configs, steps), strict=True))


@functools.cache
def expected(folder, router_aux_coef):
    return oracle.train_step(oracle.load(folder), None, RECORDS, {"router_aux_coef": router_aux_coef})[0][1]


@pytest.mark.parametrize(
    ("parallel", "recompute"),
    swept_after(
        2,
        [
            ({}, "offload"),
            (SPLIT, "selective"),
            ({}, "full"),
            ({"tensor": 2}, "offload"),
            ({"tensor": 4, "sequence": True, "expert_tensor": 2, "expert": 2}, "offload"),
            ({"pipeline": 2, "virtual_pipeline": 2}, "offload"),
            ({"context": 2}, "selective"),
            ({**SPLIT, "context": 2, "expert": 2}, "offload"),
        ],
    ),
    ids=named,
)
def test_gradients_match_float64(tiny_model, parallel, recompute):
    train = {"recompute": recompute, "tile_tokens": 12, "micro_batch_tokens": 60}
    dense = DENSE + [("gemma4_text", GEMMA4_SMALL)] * ("pipeline" not in parallel)
    runs = [(dense, {key: value for key, value in parallel.items() if "expert" not in key}, 0)]
    runs += [(SPARSE, parallel, 0.1)] * (parallel != {"tensor": 2})  # experts need SP
    for families, layout, coef in runs:
        folders = [tiny_model(family, **changes) for family, changes in families]
        sections = {"parallel": layout, "train": train, "algorithm": {"router_aux_coef": coef}}
        configs = [replay_config(folder, **sections) for folder in folders]
        for folder, (result, *_) in zip(folders, trained(configs, [RECORDS]), strict=True):
            error, name = oracle.worst_error(result["gradients"][0], expected(folder, coef))
            # Without tiles too, float32 alone costs 1e-5 in transformers' delta rule, and at TP 4 in gpt-oss's sinks.
            assert error < (3 * LIMIT if "qwen3_5" in folder or name.endswith("sinks") else LIMIT), (folder, name)
            assert 0 < max(result["tiles"]) <= 12
            assert result["host"] or recompute != "offload"


def assert_tiles_change_nothing(configs, steps, recompute="offload", tile_tokens=9):
    """Whole micro-batches are compared with the oracle elsewhere. Returns the sizes of all ranks' tiles."""
    tiled = [merged(config, {"train": {"recompute": recompute, "tile_tokens": tile_tokens}}) for config in configs]
    results = trained([*configs, *tiled], steps)
    for config, (whole, *_), (parts, *_) in zip(configs, results, results[len(configs) :], strict=False):
        assert (bool(whole["tiles"]), bool(parts["tiles"])) == (False, True)
        for ours, theirs in zip(parts["gradients"], whole["gradients"], strict=True):
            error, name = oracle.worst_error(ours, {name: each.double() for name, each in theirs.items()})
            assert error < 3 * LIMIT, (config, name)
        for ours, theirs in zip(parts["metrics"], whole["metrics"], strict=True):
            for name in {"loss", "kl", "routing_mismatch", "router_aux_loss"} & theirs.keys():
                assert ours[name] == pytest.approx(theirs[name], abs=LIMIT), (config, name)
    return set().union(*(rank["tiles"] for result in results for rank in result))


@pytest.mark.parametrize(
    ("parallel", "recompute"),
    swept_after(
        1,
        [
            ({"expert": 2, **OVERLAPPED}, "offload"),
            ({"expert": 2, **OVERLAPPED}, "selective"),
            ({**SPLIT, "expert_tensor": 1, "expert": 3, "data": 3}, "full"),  # a TP group spans two EP groups
        ],
    ),
    ids=named,
)
def test_ranks_with_few_rows_keep_step_and_an_overlapped_reduction_waits_for_all_tiles(tiny_model, parallel, recompute):
    """Megatron learns in the first step how often a gradient arrives. Later steps have more tiles, and fewer."""
    record = {"step": 1, "group": 0, "prompt_ids": [5], "completion_ids": [9, 8], "reward": 0.0}
    steps = [[record, record | {"completion_ids": list(range(60, 60 + n)), "reward": 1.0}] for n in (15, 60, 5)]
    folder = tiny_model("glm4_moe", n_routed_experts=6, n_group=1, topk_group=1)
    sections = {"parallel": parallel, "train": {"micro_batch_tokens": 1}, "optimizer": {"lr": 0.0}}
    config = replay_config(folder, algorithm={"router_aux_coef": 0.1}, **sections)
    assert 0 in assert_tiles_change_nothing([config], steps, recompute)


@pytest.mark.parametrize("parallel", swept_after(1, [{}, {**SPLIT, "expert": 2}]), ids=named)
def test_adapters_replayed_routing_and_forward_passes(tiny_model, parallel):
    folder = tiny_model("gpt_oss")
    config = replay_config(folder, parallel=parallel, optimizer=SGD, train={"micro_batch_tokens": 60})
    config = merged(config, {"algorithm": {"router_replay": "trainer", "updates_per_step": 2, "kl_coef": 0.5}})
    adapted = merged(config, {"lora": {"path": adapter_for(folder, target_parameters=EXPERTS)}})
    packed = merged(adapted, {"model": {"quantize": "nf4"}})
    assert_tiles_change_nothing([config, adapted, packed], [RECORDS])
    assert_tiles_change_nothing([config], [RECORDS], "none")  # it records in tiles, and replays whole


def test_host_memory_is_reused_and_offloading_changes_no_bit(tiny_model):
    config = replay_config(tiny_model("qwen3"), optimizer=SGD, train={"micro_batch_tokens": 30, "share_prompts": False})
    configs = [merged(config, {"train": {"recompute": name}}) for name in ("full", "offload")]
    (full,), (offload,) = trained(configs, [skewed_records(step) for step in (1, 2)])
    assert all(torch.equal(weight, full["weights"][name]) for name, weight in offload["weights"].items())
    assert offload["host"] == 4 * 2**24  # a block for each layer


@pytest.mark.parametrize("recompute", swept_after(1, ["offload", "selective", "full", "none"]))
def test_a_step_leaves_nothing_for_the_garbage_collector(tiny_model, recompute):
    """It runs too rarely to free a micro-batch's memory. This model hands keys and embeddings from layer to layer."""
    train = {"recompute": recompute, "tile_tokens": 8, "micro_batch_tokens": 16}
    config = replay_config(tiny_model("gemma4_text", **GEMMA4_SMALL), train=train, algorithm={"kl_coef": 0.1})
    assert on_layout(config, _left_by_a_step, config) == [[]]


def _left_by_a_step(build, config):
    learner = build(config)
    gc.disable()  # in a process of its own
    _train(learner, [RECORDS])
    return [type(each).__name__ for each in gc.get_objects() if type(each) in (Forest, HeldPrefix, HostCopy)]


def test_a_run_warns_at_its_start_if_the_host_cannot_hold_its_longest_episode(tiny_model, monkeypatch, caplog):
    config = replay_config(tiny_model("qwen3"), train={"recompute": "offload"}, rollout={"max_new_tokens": 1 << 21})
    with learners(parse_config(config).parallel) as build:
        for limit, warns in ((2**30 + 1, False), (2**29, True)):  # 4 layers of 32 float32 numbers for each token
            monkeypatch.setattr(free_memory, "cgroup_limits", lambda limit=limit: [limit])
            build(config)
            assert ("may pin 1.0 GiB of the host's memory, and this machine has 0.5" in caplog.text) == warns
