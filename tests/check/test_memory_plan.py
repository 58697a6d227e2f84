"""The memory plan against what real ranks hold, and the hardware recipes against the plan."""

import gc
import re
import weakref
from dataclasses import replace

import pytest
import torch
import transformers

from megatron_grpo.check.layout import describe_layout
from megatron_grpo.check.memory_plan import Hardware, MemoryPlan
from megatron_grpo.config import load_config, parse_config
from megatron_grpo.kernels.delta import rule
from megatron_grpo.models import open_model
from megatron_grpo.models.lora.opening import open_adapter
from megatron_grpo.models.planning.memory import Models, estimate_memory
from megatron_grpo.parallel.layout import Layout
from tests.support.layouts import credited_records, named, on_device, on_layout
from tests.support.recorded import merged, replay_config
from tests.support.sweep import swept_after
from tests.support.tiny import FAMILY_SIZES, GEMMA4_EXPERTS, GEMMA4_SMALL

SIZES = {"data": {"max_prompt_tokens": 56}, "rollout": {"max_new_tokens": 200}, "train": {"micro_batch_tokens": 256}}


def records(count):
    """Sequences that each fill a micro-batch."""
    return [
        {
            "step": 1,
            "group": i // 2,
            "prompt_ids": [5 + i // 2] * 57,
            "completion_ids": list(range(i, i + 200)),
            "reward": i,
        }
        for i in range(count)
    ]


class Held:
    """Follows the bytes that autograd keeps for backward."""

    def __init__(self, ignored):
        self.ignored, self.counts, self.sizes, self.peak = ignored, {}, {}, 0

    def pack(self, tensor):
        key = tensor.untyped_storage().data_ptr()
        if key in self.ignored:
            return tensor.detach(), None
        self.counts[key] = self.counts.get(key, 0) + 1
        self.sizes[key] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(size for other, size in self.sizes.items() if self.counts[other]))
        return tensor.detach(), Release(self.counts, key)


class Release:
    def __init__(self, counts, key):
        self.counts, self.key = counts, key

    def __del__(self):
        self.counts[self.key] -= 1


def _measure(build, config, sequences=8):
    rule._RECOMPUTED_FROM = 0  # as at any real size
    learner = build(config)
    held = Held({storage.data_ptr() for storage in on_device(learner)})
    with torch.autograd.graph.saved_tensors_hooks(held.pack, lambda packed: packed[0]):
        learner.learn(1, credited_records(learner, records(sequences)))
    return learner.policy.ranks.place.pipeline, sum(storage.nbytes() for storage in on_device(learner)), held.peak


@pytest.mark.parametrize(
    ("family", "sections"),
    swept_after(
        3,
        [
            ("llama", {"algorithm": {"kl_coef": 0.1}}),
            ("qwen3", {"parallel": {"tensor": 2, "sequence": True}, "model": {"dtype": "bfloat16"}}),
            ("qwen2", {"parallel": {"pipeline": 2, "data": 2}}),
            ("qwen2", {"parallel": {"pipeline": 2, "virtual_pipeline": 2}}),
            ("qwen3", {"parallel": {"context": 2}, "train": {"recompute": "selective"}}),
            ("llama", {"train": {"recompute": "full"}, "optimizer": {"name": "sgd"}}),
            ("qwen3", {"train": {"recompute": "offload", "tile_tokens": 64}, "parallel": {"pipeline": 2}}),
            ("qwen3_moe", {"train": {"recompute": "selective", "tile_tokens": 64}, "parallel": {"expert": 2}}),
            ("llama", {"train": {"recompute": "full", "tile_tokens": 64}, "parallel": {"tensor": 2, "sequence": True}}),
            ("qwen3_moe", {"parallel": {"expert": 2}}),
            ("qwen3_moe", {"parallel": {"tensor": 2, "sequence": True, "expert_tensor": 1}}),
            ("qwen3_moe", {"train": {"recompute": "selective"}, "algorithm": {"router_aux_coef": 0.1}}),
            ("deepseek_v3", {"parallel": {"tensor": 2, "sequence": True}}),
            ("gemma3_text", {}),
            ("gpt_oss", {"parallel": {"expert": 2}}),
            ("qwen3_5_moe_text", {"parallel": {"context": 2}}),
        ],
    ),
    ids=named,
)
def test_the_estimate_matches_real_ranks(tiny_model, family, sections):
    tiny = FAMILY_SIZES[family]
    sizes = {"moe_intermediate_size": 192} if "moe_intermediate_size" in tiny else {"intermediate_size": 384}
    sizes |= {"layer_types": tuple(tiny["layer_types"] * 2)} if "layer_types" in tiny else {}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32} if "linear_key_head_dim" in tiny else {}
    sizes |= {"qk_nope_head_dim": 32, "v_head_dim": 32} if "v_head_dim" in tiny else {"head_dim": 32}
    assert_estimate_matches(tiny_model(family, hidden_size=128, num_hidden_layers=8, **sizes), sections)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "sections"),
    [
        ("dense", {"parallel": {"pipeline": 2}}),
        ("small", {}),
        ("small", {"train": {"recompute": "full"}}),
        ("small", {"parallel": {"tensor": 2, "sequence": True, "context": 2}}),
        ("experts", {"parallel": {"expert": 2}}),
    ],
    ids=named,
)
def test_the_estimate_matches_each_shape_of_gemma_4(tiny_model, shape, sections):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "global_head_dim": 64}
    sizes |= {
        "dense": {},
        "small": GEMMA4_SMALL | {"hidden_size_per_layer_input": 32},
        "experts": GEMMA4_EXPERTS | {"moe_intermediate_size": 96},
    }[shape]
    assert_estimate_matches(tiny_model("gemma4_text", **sizes), sections)


def assert_estimate_matches(folder, sections):
    values = merged(replay_config(folder), SIZES, sections)
    config = parse_config(values)
    model, layout = open_model(folder).architecture, Layout.resolve(config.parallel)
    stages = estimate_memory(Models(model), config, layout, on_gpu=False, prompt_tokens=config.data.max_prompt_tokens)
    for stage, state, activations in on_layout(values, _measure, values):
        plan = stages[stage]
        planned_state = plan.weights + plan.gradients + plan.optimizer + plan.reference
        print(
            f"planned / measured: state {planned_state / state:.3f}, activations {plan.activations / activations:.3f}"
        )
        assert planned_state == pytest.approx(state, rel=0.02)
        assert plan.activations == pytest.approx(activations, rel=0.15)


@pytest.mark.parametrize("pipeline", [1, 2])
def test_ten_times_the_sequences_hold_the_same_activations(tiny_model, pipeline):
    values = merged(replay_config(tiny_model("llama")), SIZES, {"parallel": {"pipeline": pipeline}})
    few, many = (on_layout(values, _measure, values, sequences) for sequences in (4, 40))
    for (*_, usual), (*_, larger) in zip(few, many, strict=True):
        assert 0 < larger < 1.01 * usual


def sized(family, layers, hidden, heads, kv_heads, **rest):
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return transformers.AutoConfig.for_model(
        family, vocab_size=151936, hidden_size=hidden, head_dim=128, **sizes, **rest
    )


# The world size, the model's sizes, and the parameters in billions that its card states.
RECIPES = {
    "qwen2.5_1.5b_1gpu": (1, sized("qwen2", 28, 1536, 12, 2, intermediate_size=8960, tie_word_embeddings=True), 1.54),
    "qwen3_8b_1node": (4, sized("qwen3", 36, 4096, 32, 8, intermediate_size=12288), 8.2),
    "qwen3_32b_4nodes": (24, sized("qwen3", 64, 5120, 64, 8, intermediate_size=25600), 32.8),
    "qwen3_30b_a3b_3nodes": (16, sized("qwen3_moe", 48, 2048, 32, 4, num_experts=128, moe_intermediate_size=768), 30.5),
    "qwen3.5_35b_a3b_3nodes": (16, transformers.AutoConfig.for_model("qwen3_5_moe"), 34.7),  # the class's defaults
    "gpt_oss_20b_2nodes": (
        8,
        transformers.AutoConfig.for_model("gpt_oss", num_hidden_layers=24, num_local_experts=32),
        20.9,
    ),
}


def architecture_of(name, folder):
    RECIPES[name][1].save_pretrained(folder)
    return open_model(str(folder), weights=False).architecture


def plan_of(config, model, world_size=None, prompt_tokens=512):
    return MemoryPlan(config, model, Hardware.find(config, world_size, 79), prompt_tokens)


@pytest.mark.parametrize(("name", "gpus"), list(zip(RECIPES, (1, 8, 32, 24, 24, 16), strict=True)))
def test_a_hardware_recipe_fits_its_80_gb_gpus(name, gpus, tmp_path):
    ranks, _, billions = RECIPES[name]
    config, model = load_config(name), architecture_of(name, tmp_path)
    assert model.parameter_count / 1e9 == pytest.approx(billions, abs=0.05)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(RECIPES[name][1].get_text_config())
    assert model.parameter_count == theirs.num_parameters()
    for world_size in (None, ranks, gpus):
        plan = plan_of(config, model, world_size)
        assert (plan.target.layout.world_size, plan.target.server_gpus or 0) == (ranks, gpus - ranks)
        assert [need.fits for need in plan.needs] == [True] * (1 + (config.rollout.engine == "vllm"))
    print(*describe_layout(plan), sep="\n")


def test_auto_takes_the_largest_budget_that_fits(tmp_path):
    model = architecture_of("qwen2.5_1.5b_1gpu", tmp_path)

    def plan_on(gib, *overrides):
        config = load_config("qwen2.5_1.5b_1gpu", ["data.max_prompt_tokens=200", *overrides])
        return MemoryPlan(config, model, Hardware.find(config, 1, gib), 200)

    budgets = [plan_on(gib).fitted.train.token_budget for gib in (16, 40, 48, 79, 140)]
    assert 1024 == budgets[0] < budgets[1] < budgets[2] < budgets[3] <= budgets[4] == 32_768
    for gib, budget in zip((40, 48), budgets[1:], strict=False):
        assert plan_on(gib).trainer.fits
        assert not plan_on(gib, f"train.micro_batch_tokens={budget + 512}").trainer.fits
    assert plan_on(48, "data.max_prompt_tokens=null").fitted.train.token_budget < budgets[2]  # a prefix may be held
    assert plan_on(48, "rollout.lag=1").fitted.train.token_budget < budgets[2]  # the cache needs room beside it
    assert plan_on(48, "train.micro_batch_tokens=100").fitted.train.token_budget == 100
    assert plan_on(48, "rollout.max_new_tokens=30000").fitted.train.token_budget == pytest.approx(budgets[2], abs=512)
    staged = load_config("qwen2.5_1.5b_1gpu", ["parallel.pipeline=2"])
    assert MemoryPlan(staged, model, Hardware.find(staged, 2, 79), 200).fitted.train.token_budget == 256 * 256 // 8
    assert plan_on(None).fitted.train.token_budget == 4096


def test_the_embedded_engine_adds_only_what_exists_beside_training(tmp_path):
    model = architecture_of("qwen2.5_1.5b_1gpu", tmp_path)

    def engine_gib(*overrides):
        config = load_config("qwen2.5_1.5b_1gpu", overrides)
        adapter = open_adapter(config.lora, None, model, 0) if config.lora.is_on else None
        return replace(plan_of(config, model, 1), adapter=adapter).stages[0].engine / 2**30

    assert engine_gib() == 0
    prefill = 1024 * 2 * (5 * 8960 + 4 * 1536)  # an MLP's activations, and the residual stream
    copy_and_cache = 1.544e9 * 2 + 1024 * 28 * 1024
    assert engine_gib("rollout.lag=1") == pytest.approx((copy_and_cache + prefill) / 2**30, abs=0.01)
    assert 0 < engine_gib("rollout.lag=1", "lora.rank=8") < 0.2


def test_a_server_must_hold_the_weights_and_one_sequence(tmp_path):
    config = load_config("qwen3_32b_4nodes", ["vllm.tensor=1"])
    model = architecture_of("qwen3_32b_4nodes", tmp_path)
    short, long = (plan_of(config, model, prompt_tokens=tokens).server for tokens in (0, 30_000))
    assert short.gib == pytest.approx(32.8e9 * 2 / 2**30 + 1, abs=0.1)  # a token's keys and values are 256 KiB
    assert (short.fits, long.fits) == (True, False)


@pytest.mark.parametrize(
    ("name", "start", "world_size", "grows"),
    [
        ("gsm8k", ["rollout.engine=vllm"], 2, True),
        ("qwen3_8b_1node", ["optimizer.name=sgd"], 8, True),
        ("qwen3_8b_1node", [], 8, False),
        ("qwen3_32b_4nodes", ["train.micro_batch_tokens=30000", "vllm={tensor: 1, memory_share: 0.5}"], None, False),
    ],
)
def test_suggested_overrides_fit_as_they_are_pasted(name, start, world_size, grows, tmp_path):
    model = architecture_of("qwen3_32b_4nodes", tmp_path)
    report = "\n".join(describe_layout(plan_of(load_config(name, start), model, world_size)))
    assert "This does not fit" in report
    assert ("Nothing fits on" in report) == grows
    suggestions = re.findall(r"GiB  (TP .*):  (.*)", report)
    assert suggestions
    for layout, overrides in suggestions:
        plan = plan_of(load_config(name, start + overrides.split()), model)
        assert str(plan.target.layout) == layout
        assert all(need.fits for need in plan.needs)


def _parameters_left_behind(build, config):
    learner = build(config)
    learner.learn(1, credited_records(learner, records(2)))
    parameters = [weakref.ref(each) for each in learner.policy.parameters.values()]
    del learner
    gc.collect()
    return sum(each() is not None for each in parameters)


def test_a_finished_learner_frees_its_parameters(tiny_model):
    """A program may train several times."""
    config = replay_config(tiny_model("qwen3_moe"), parallel={"tensor": 2, "sequence": True})
    assert on_layout(config, _parameters_left_behind, config) == [0, 0]
