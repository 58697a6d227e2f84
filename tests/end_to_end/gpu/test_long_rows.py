"""Offloading and tiles on the GPU's kernels, and the memory plan against the peak of what those allocate."""

import pytest

from megatron_grpo.config import parse_config
from megatron_grpo.models.planning.memory import Models, estimate_memory
from tests.support.gpu.allocations import allocating_as_a_gpu, peak_bytes
from tests.support.gpu.host_reads import no_host_reads
from tests.support.gpu.training import KERNELS, assert_gradients_match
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


def measured(folder, sections, tokens=TOKENS, forward_only=False):
    """The plan, the bytes that stay between steps, and the peak of a pass over rows of so many tokens."""
    train = {"kernels": "triton", "micro_batch_tokens": 64, "tile_tokens": 256, "share_prompts": False}
    sizes = {"model": {"dtype": "bfloat16"}, "rollout": {"max_new_tokens": tokens - 1}, "train": train}
    config, row = merged(replay_config(folder), sizes, sections), [7] * (tokens - 1)
    records = [{"step": 1, "group": 0, "prompt_ids": [5], "completion_ids": row, "reward": each} for each in (0, 1)]
    with learners(parse_config(config).parallel) as build, allocating_as_a_gpu():
        learner = build(config)
        (part,) = learner.prepare(credited_records(learner, records))
        policy = learner.policy
        peak = peak_bytes(lambda: policy.logprobs(part.batches) if forward_only else learner.backward(part))
        (plan,) = estimate_memory(Models(policy.model, policy.adapter), learner.config, policy.ranks.layout, True, 1)
        return plan, sum(storage.nbytes() for storage in on_device(learner)), peak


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
    plan, state, peak = measured(folder, merged({"train": {"recompute": recompute}}, sections))
    print(f"planned / measured: {plan.in_a_pass / peak:.3f}")
    assert 0.92 < plan.in_a_pass / peak < 1.15
    assert plan.weights + plan.gradients <= state <= 1.02 * (plan.total - plan.in_a_pass)


@pytest.mark.triton
@pytest.mark.parametrize("forward_only", swept_after(1, [False, True]))
def test_what_a_longer_row_adds_depends_neither_on_the_mlp_nor_on_the_layers(tiny_model, forward_only):
    def growth(**changes):
        folder = tiny_model("qwen3", **_COMMON | SHAPES["qwen3"] | changes)
        sections = LORA | {"train": {"recompute": "offload"}}
        short, long = (measured(folder, sections, tokens, forward_only)[2] for tokens in (TOKENS, 2 * TOKENS))
        return long - short

    assert growth(intermediate_size=1024, num_hidden_layers=6) == pytest.approx(growth(intermediate_size=64), rel=0.1)
