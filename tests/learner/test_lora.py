"""Updates from a PEFT adapter, against PEFT's own in float64."""

import functools
from pathlib import Path

import pytest
import torch

from megatron_grpo.kernels.layers.accumulation import gradient_buffer
from megatron_grpo.models import open_model
from megatron_grpo.models.lora.peft_tensors import open_peft, peft_tensors
from megatron_grpo.models.planning.memory import Models, estimate_memory
from tests.support import oracle
from tests.support.adapters import EXPERTS, adapter_for, by_file_name, load
from tests.support.layouts import (
    BUCKET_BYTES,
    LIMIT,
    OVERLAPPED,
    collect,
    credited_records,
    named,
    on_device,
    on_layout,
)
from tests.support.recorded import cut, dialogues, forgetful, merged, replay_config
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_EXPERTS, GEMMA4_SMALL

RECORDS = forgetful(cut(dialogues(groups=2)))
# In the second update the policy has left the reference, which is the adapter as it came.
ALGORITHM, LR = {"updates_per_step": 2, "kl_coef": 0.5}, 0.3
PATTERNS = {"rank_pattern": {"k_proj": 2, r"layers\.1\..*down_proj": 5}, "alpha_pattern": {"v_proj": 11}}
DENSE = [
    ("llama", PATTERNS),
    ("qwen2", {"use_rslora": True, "target_modules": ["q_proj", "v_proj", "up_proj"], "layers_to_transform": [1]}),
    ("phi3", {}),
    ("qwen3_5_text", {}),
]
SPARSE = [
    ("deepseek_v3", {}),  # PEFT adapts its routers too
    ("gpt_oss", {"target_parameters": EXPERTS}),
    ("qwen3_5_moe_text", {"target_modules": ["shared_expert_gate", "in_proj_z"], "target_parameters": EXPERTS[:1]}),
]


@functools.cache
def expected(model, adapter):
    trained = load(model, adapter)
    updates = oracle.train_step(trained, load(model, adapter), RECORDS, ALGORITHM, LR)
    return [(loss, by_file_name(gradients)) for loss, gradients in updates], by_file_name(oracle.hub_tensors(trained))


def _train_each(build, configs):
    return [_train(build(config)) for config in configs]


def _train(learner):
    gradients, policy, apply = [], learner.policy, learner.policy.step

    def record_then_apply(*args):
        gradients.append(collect(policy.gradients([0], BUCKET_BYTES)))
        apply(*args)

    policy.step = record_then_apply
    metrics = learner.learn(1, credited_records(learner, RECORDS)).metrics
    return metrics, gradients, collect(policy.weights([0], BUCKET_BYTES, form="adapter"))


def assert_matches_peft(cases, parallel, train):
    optimizer = {"name": "sgd", "lr": LR, "max_grad_norm": None}
    sections = {"parallel": parallel, "train": train, "algorithm": ALGORITHM, "optimizer": optimizer}
    configs = [replay_config(model, lora={"path": adapter}, **sections) for model, adapter in cases]
    for (model, folder), (metrics, gradients, weights) in zip(
        cases, on_layout(configs[0], _train_each, configs)[0], strict=True
    ):
        updates, trained = expected(model, folder)
        adapter = open_peft(Path(folder), open_model(model).architecture)
        limit = 3 * LIMIT if "qwen3_5" in model else LIMIT  # transformers runs the delta rule in float32
        limits = (limit, 3 * limit)  # the second update starts from the first one's rounding
        for update, actual, (loss, wanted), limit in zip(metrics["updates"], gradients, updates, limits, strict=True):
            error, name = oracle.worst_error(dict(peft_tensors(adapter, actual.__getitem__)), wanted)
            assert error < limit, (model, name)
            assert update["loss"] == pytest.approx(loss, abs=limit)
            assert update["grad_norm"] == pytest.approx(
                sum(each.norm().item() ** 2 for each in wanted.values()) ** 0.5, rel=limit
            )
        assert metrics["kl"] > 1e-4
        assert oracle.worst_error(dict(peft_tensors(adapter, weights.__getitem__)), trained)[0] < limit


@pytest.mark.parametrize(
    ("parallel", "train"),
    swept_after(
        2,
        [
            ({}, {"recompute": "full"}),
            ({"tensor": 2}, {}),
            ({"tensor": 2, "sequence": True}, {"recompute": "selective"}),
            ({"tensor": 4, "sequence": True, "expert_tensor": 2, "expert": 2}, {}),  # above the KV heads
            (
                {"pipeline": 2, "data": 2, "expert": 2},
                {"micro_batch_tokens": 30},
            ),  # one stage has no adapter of Qwen2's
            ({"pipeline": 2, "virtual_pipeline": 2}, {"micro_batch_tokens": 30}),
            ({"context": 2, "overlap_grad_reduce": True}, {"micro_batch_tokens": 30}),
        ],
    ),
    ids=named,
)
def test_updates_equal_pefts(tiny_model, parallel, train):
    def cases(families):
        return [(model := tiny_model(family), adapter_for(model, **options)) for family, options in families]

    dense, sparse = cases(DENSE), cases(SPARSE)
    if "pipeline" not in parallel:
        small = tiny_model("gemma4_text", **GEMMA4_SMALL | {"attention_k_eq_v": True})
        dense.append((small, adapter_for(small, exclude_modules=["per_layer_model_projection"])))
    gemma = tiny_model("gemma4_text", **GEMMA4_EXPERTS)
    sparse.append((gemma, adapter_for(gemma, target_parameters=["experts.gate_up_proj", "experts.down_proj"])))
    assert_matches_peft(dense, {key: value for key, value in parallel.items() if "expert" not in key}, train)
    if parallel != {"tensor": 2}:  # experts need SP
        assert_matches_peft(sparse, parallel, train)


def _bytes_held(build, configs):
    results = []
    for config in configs:
        learner = build(config)
        learner.learn(1, credited_records(learner, RECORDS))
        policy = learner.policy
        assert not learner.frozen
        assert not any("main_grad" in vars(weight) or weight.grad is not None for weight in policy.base.values())
        assert all(gradient_buffer(factor).any() for name, factor in policy.factors.items() if "_b" in name)
        stages = estimate_memory(Models(policy.model, policy.adapter), learner.config, policy.ranks.layout, False, 20)
        plan = stages[policy.ranks.place.pipeline]
        planned = plan.weights + plan.gradients + plan.optimizer + plan.reference
        results.append((sum(storage.nbytes() for storage in on_device(learner)), planned))
    return results


def test_frozen_weights_have_no_state_and_the_plan_knows(tiny_model):
    model = tiny_model("qwen3_moe")
    sections = {"parallel": {"pipeline": 2, "expert": 2, **OVERLAPPED}, "algorithm": {"kl_coef": 0.1}}
    configs = [
        merged(replay_config(model, lora=lora, **sections), {"model": {"dtype": dtype}})
        for lora in ({"rank": 4}, {"path": adapter_for(model)})
        for dtype in ("float32", "bfloat16")
    ]
    for results in on_layout(configs[0], _bytes_held, configs):
        for held, planned in results:
            assert held == pytest.approx(planned, rel=0.05)  # Megatron pads its buffers


def _first_weights(build, config):
    return collect(build(config).policy.weights([0], BUCKET_BYTES, form="adapter"))


def test_a_new_adapter_depends_on_the_seed_and_not_on_the_layout(tiny_model):
    def first(**sections):
        config = replay_config(tiny_model("qwen3_moe"), lora={"rank": 4}, **sections)
        return on_layout(config, _first_weights, config)[0]

    alone, split, other = first(), first(parallel={"tensor": 2, "sequence": True}), first(seed=1)
    assert len({tensor.sum().item() for name, tensor in alone.items() if "lora_A" in name}) == len(alone) / 2
    for name, tensor in alone.items():
        assert torch.equal(tensor, split[name])
        if "lora_A" in name:
            assert 0.8 < tensor.abs().max() * tensor.shape[-1] ** 0.5 <= 1
            assert not torch.equal(tensor, other[name])
        else:
            assert not tensor.any()
