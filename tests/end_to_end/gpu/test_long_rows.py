"""Offloading and tiles on the GPU's kernels, and the memory plan against the peak of what those allocate."""

from unittest import mock

import pytest

from megatron_grpo.config import parse_config
from megatron_grpo.kernels import host_copies
from megatron_grpo.models.planning.memory import Models, estimate_memory
from megatron_grpo.parallel.layout import Layout
from tests.support.gpu.allocations import allocating_as_a_gpu, peak_bytes
from tests.support.gpu.host_reads import no_host_reads
from tests.support.gpu.training import KERNELS, assert_gradients_match, launch, one_gpu_is_too_few
from tests.support.layouts import credited_records, learners, named, on_device
from tests.support.recorded import merged, replay_config, skewed_records
from tests.support.sweep import swept_after

TILED = {"model": {"dtype": "float32"}, "train": {"recompute": "offload", "tile_tokens": 16}}
LORA = {"lora": {"rank": 2}}
TOKENS = 4096
# The proportions of Qwen3-8B, Qwen3-30B-A3B and gpt-oss.
_COMMON = {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 64, "max_position_embeddings": 4 * TOKENS}
SHAPES = {
    "qwen3": {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 768},
    "qwen3_moe": {"hidden_size": 128, "num_attention_heads": 4, "num_experts": 16, "num_experts_per_tok": 8},
    "gpt_oss": {"hidden_size": 192, "num_attention_heads": 4, "intermediate_size": 192, "layer_types": None},
}
SHAPES["qwen3_moe"] |= {"moe_intermediate_size": 64}
SHAPES["gpt_oss"] |= {"num_local_experts": 8, "num_experts_per_tok": 4}


@pytest.mark.parametrize("family", swept_after(1, ["qwen3_moe", "qwen3", "gpt_oss", "qwen3_5_moe_text"]))
def test_gradients_match_float64(tiny_model, family):
    assert_gradients_match(merged(replay_config(tiny_model(family)), KERNELS, TILED))


def test_the_host_waits_for_no_copy_and_no_tile(tiny_model):
    config = merged(replay_config(tiny_model("qwen3_moe")), KERNELS, TILED)
    with learners(parse_config(config).parallel) as build:
        learner = build(config)
        (part,) = learner.prepare(credited_records(learner, skewed_records()))
        learner.backward(part)  # it compiles, and pins
        with no_host_reads():
            learner.policy.run(part.batches, lambda index, head: head.hidden.sum())


def measured(folder, sections, tokens=TOKENS, forward_only=False, prompt=1):
    """For each rank: the plan, the bytes that stay between steps, the peak of a pass, and the bytes on the host."""
    train = {"kernels": "triton", "micro_batch_tokens": 64, "tile_tokens": 256, "share_prompts": prompt > 1}
    sizes = {"model": {"dtype": "bfloat16"}, "rollout": {"max_new_tokens": tokens - prompt}, "train": train}
    config = merged(replay_config(folder), sizes, sections)
    ranks = Layout.resolve(parse_config(config).parallel).world_size
    return launch(ranks, _measure, config, tokens, forward_only, prompt)


def _measure(config, tokens, forward_only, prompt):
    row = {"step": 1, "group": 0, "prompt_ids": [5] * prompt}
    records = [row | {"completion_ids": [7 + each] * (tokens - prompt), "reward": each**2} for each in range(3)]
    small_blocks = mock.patch.object(host_copies, "BLOCK_BYTES", 1 << 16)
    with learners(parse_config(config).parallel) as build, allocating_as_a_gpu(), small_blocks:
        learner = build(config)
        (part,) = learner.prepare(credited_records(learner, records))
        policy, ranks = learner.policy, learner.policy.ranks
        peak = peak_bytes(lambda: policy.logprobs(part.batches) if forward_only else learner.backward(part))
        stages = estimate_memory(Models(policy.model, policy.adapter), learner.config, ranks.layout, True, prompt)
        state = sum(storage.nbytes() for storage in on_device(learner))
        return stages[ranks.place.pipeline], state, peak, policy.host.size


@pytest.mark.triton
@pytest.mark.parametrize(
    ("family", "recompute", "sections"),
    swept_after(
        3,
        [
            ("qwen3", "offload", LORA),
            ("gpt_oss", "offload", {"lora": {"rank": 2, "targets": ["q_proj"]}, "model": {"quantize": "nf4"}}),
            ("qwen3_moe", "selective", {}),
            *((family, name, {}) for family in SHAPES for name in ("none", "full", "offload")),
            *((family, "full", LORA | {"train": {"tile_tokens": TOKENS}}) for family in SHAPES),
            ("qwen3", "offload", LORA | {"model": {"quantize": "nf4"}}),
        ],
    ),
    ids=named,
)
def test_the_plan_matches_the_peak_of_a_long_row(tiny_model, family, recompute, sections):
    folder = tiny_model(family, **_COMMON, **SHAPES[family])
    ((plan, state, peak, host),) = measured(folder, merged({"train": {"recompute": recompute}}, sections))
    print(f"planned / measured: {plan.in_a_pass / peak:.3f}")
    assert 0.92 < plan.in_a_pass / peak < 1.15
    assert plan.weights + plan.gradients <= state <= 1.02 * (plan.total - plan.in_a_pass)
    assert plan.host == host


@pytest.mark.triton
@pytest.mark.parametrize("recompute", swept_after(1, ["offload", "none", "selective", "full"]))
def test_the_plan_covers_a_long_prompt_that_is_held(tiny_model, recompute):
    """Without recomputation, the prompt and a completion are both kept. With it, only one of them is at a time."""
    folder = tiny_model("qwen3", **_COMMON | SHAPES["qwen3"] | {"num_hidden_layers": 4})
    ((plan, _, peak, host),) = measured(folder, LORA | {"train": {"recompute": recompute}}, 3072, prompt=2048)
    print(f"planned / measured: {plan.in_a_pass / peak:.3f}, on the host {plan.host / (host or 1):.3f}")
    assert 0.92 < plan.in_a_pass / peak < (1.7 if host else 1.15)
    assert 0.92 * host <= plan.host <= 1.15 * host


@pytest.mark.triton
@pytest.mark.sweep
def test_shorter_completions_of_that_prompt_take_all_of_the_plan(tiny_model):
    """They fit one micro-batch with it, so nothing is held. That is why the plan is no tighter above."""
    folder = tiny_model("qwen3", **_COMMON | SHAPES["qwen3"] | {"num_hidden_layers": 4})
    ((plan, _, peak, _),) = measured(folder, LORA | {"train": {"recompute": "offload"}}, 2048 + 341, prompt=2048)
    print(f"planned / measured: {plan.in_a_pass / peak:.3f}")
    assert 0.92 < plan.in_a_pass / peak < 1.15


@pytest.mark.triton
@pytest.mark.sweep
@pytest.mark.parametrize("recompute", ["none", "offload"])
def test_the_plan_matches_the_peak_with_delta_nets(tiny_model, recompute):
    """The proportions of Qwen3.5-27B. The scan's memory depends on the size of a head, so that is real."""
    sizes = {"num_hidden_layers": 4, "hidden_size": 320, "num_attention_heads": 6, "intermediate_size": 1088}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
    folder = tiny_model("qwen3_5_text", **_COMMON | sizes, linear_key_head_dim=128, linear_value_head_dim=128)
    ((plan, _, peak, _),) = measured(folder, LORA | {"train": {"recompute": recompute}})
    print(f"planned / measured: {plan.in_a_pass / peak:.3f}")
    assert 0.92 < plan.in_a_pass / peak < 1.15


@pytest.mark.triton
@pytest.mark.sweep
@one_gpu_is_too_few
@pytest.mark.parametrize(
    "parallel", [{"tensor": 2}, {"tensor": 2, "sequence": True}, {"context": 2}, {"pipeline": 2}], ids=named
)
def test_the_plan_matches_the_peak_of_each_rank(tiny_model, parallel):
    folder = tiny_model("qwen3", **_COMMON | SHAPES["qwen3"] | {"num_hidden_layers": 4, "num_key_value_heads": 2})
    for plan, _, peak, host in measured(folder, {"train": {"recompute": "offload"}, "parallel": parallel}):
        print(f"planned / measured: {plan.in_a_pass / peak:.3f}, on the host {plan.host / host:.3f}")
        assert 0.92 < plan.in_a_pass / peak < 1.2
        assert plan.host == pytest.approx(host, rel=0.05)


@pytest.mark.triton
@pytest.mark.parametrize("forward_only", swept_after(1, [False, True]))
def test_what_a_longer_row_adds_depends_neither_on_the_mlp_nor_on_the_layers(tiny_model, forward_only):
    def growth(**changes):
        folder = tiny_model("qwen3", **_COMMON | SHAPES["qwen3"] | changes)
        sections = LORA | {"train": {"recompute": "offload"}}
        short, long = (measured(folder, sections, tokens, forward_only)[0][2] for tokens in (TOKENS, 2 * TOKENS))
        return long - short

    assert growth(intermediate_size=1024, num_hidden_layers=6) == pytest.approx(growth(intermediate_size=64), rel=0.1)
