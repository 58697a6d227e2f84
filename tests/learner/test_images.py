"""Each vision family's gradients against float64 transformers, with the tower frozen and trained, at each layout."""

import functools

import pytest
import torch
import transformers

from megatron_grpo.errors import InputError
from tests.support import oracle
from tests.support.image_rows import (
    PICTURES,
    for_oracle,
    image_groups,
    image_records,
    load_with_tower,
    without_prefixes,
)
from tests.support.layouts import BUCKET_BYTES, LIMIT, OVERLAPPED, collect, credited, named, on_layout
from tests.support.recorded import replay_config
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_SMALL

DENSE = ["idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"]
HAS_GEMMA4 = not transformers.__version__.startswith("5.17.")  # that version's processor for it needs torchvision
SGD = {"name": "sgd", "lr": 0.05, "max_grad_norm": None}


@functools.cache
def expected(folder, vision, epochs=1, kl_coef=0.0):
    """The gradients of each update."""
    model, reference = load_with_tower(folder, vision == "trained"), load_with_tower(folder) if kl_coef else None
    records, algorithm = for_oracle(folder, image_records(folder)), {"epochs": epochs, "kl_coef": kl_coef}
    return [without_prefixes(each) for _, each in oracle.train_step(model, reference, records, algorithm, SGD["lr"])]


def _compute(build, configs):
    return [_gradients(build(config)) for config in configs]


def _gradients(learner):
    """Those of each update, and how many images went through this rank's tower."""
    gradients, policy, step = [], learner.policy, learner.policy.step

    def record_then_step(*args):
        gradients.append(without_prefixes(collect(policy.gradients([0], BUCKET_BYTES))))
        step(*args)

    policy.step = record_then_step
    learner.learn(1, credited(learner, image_groups(image_records(learner.config.model.path))))
    towers = {network.tower for network in (policy, *learner.frozen.values())}
    return gradients, sum(tower.passes for tower in towers)


def assert_close(actual, wanted, case, limit):
    # Softmax ignores a bias on the keys, so that its gradient is only rounding.
    scale = max(each.norm() for each in wanted.values())
    vanishing = {name for name, each in wanted.items() if each.norm() < 1e-7 * scale}
    assert all(actual[name].norm() < 1e-6 * scale for name in vanishing), case
    error, name = oracle.worst_error(*({n: each[n] for n in each.keys() - vanishing} for each in (actual, wanted)))
    assert error < limit, (case, name)


def assert_match(cases, parallel, train=None, optimizer=SGD, **algorithm):
    sections = {"parallel": parallel, "train": train or {}, "optimizer": optimizer, "algorithm": algorithm}
    configs = [
        replay_config(folder, **sections) | {"model": {"path": folder, "vision": kind}} for folder, kind in cases
    ]
    results = on_layout(configs[0], _compute, configs)
    for case, (gradients, _) in zip(cases, results[0], strict=True):
        for update, (actual, wanted) in enumerate(zip(gradients, expected(*case, **algorithm), strict=True)):
            # transformers runs the delta rule and Qwen's tower's rope in float32, whatever the dtype.
            assert_close(actual, wanted, case, (10 if update else 3) * LIMIT)
    return results


@pytest.mark.parametrize(
    ("parallel", "train"),
    swept_after(
        2,
        [
            ({}, {}),
            ({"tensor": 2, "sequence": True, "context": 2}, {"recompute": "full", "micro_batch_tokens": 60}),
            ({}, {"share_prompts": False, "recompute": "selective"}),
            ({}, {"micro_batch_tokens": 1}),  # each image is in a held prefix
            ({"tensor": 2}, {}),
            ({"tensor": 2, "sequence": True}, {"recompute": "selective"}),
            ({"pipeline": 2}, {"micro_batch_tokens": 40}),
            ({"pipeline": 2, "virtual_pipeline": 2}, {"micro_batch_tokens": 40}),
            ({"context": 2}, {}),
            ({"data": 2, **OVERLAPPED}, {"micro_batch_tokens": 40}),
        ],
    ),
    ids=named,
)
def test_gradients(tiny_vision_model, parallel, train):
    families = DENSE if parallel == {"tensor": 2} else [*DENSE, "qwen3_5_moe"]  # experts need SP
    cases = [(tiny_vision_model(family), vision) for family in families for vision in ("frozen", "trained")]
    if HAS_GEMMA4:
        small = {} if "pipeline" in parallel else GEMMA4_SMALL
        cases += [(tiny_vision_model("gemma4"), "frozen"), (tiny_vision_model("gemma4", **small), "trained")]
    assert_match(cases, parallel, train, {"name": "adamw"} if "data" in parallel else SGD)


@pytest.mark.sweep
def test_expert_parallelism_and_smolvlm2(tiny_vision_model):
    assert_match([(tiny_vision_model("qwen3_5_moe"), vision) for vision in ("frozen", "trained")], {"expert": 2})
    assert_match([(tiny_vision_model("smolvlm"), vision) for vision in ("frozen", "trained")], {})


def test_later_updates_and_the_reference_see_the_right_tower(tiny_vision_model):
    """Qwen3-VL's second stage takes features too. An image goes through a frozen tower once."""
    folder, parallel = tiny_vision_model("qwen3_vl"), {"pipeline": 2, "virtual_pipeline": 2, "data": 2}
    cases = [(folder, "frozen"), (folder, "trained")]
    results = assert_match(cases, parallel, {"micro_batch_tokens": 40}, epochs=2, kl_coef=0.3)
    assert sum(frozen[1] for frozen, _ in results) == len(PICTURES)


def _two_adam_steps(build, config):
    learner = build(config)
    for step in (1, 2):
        learner.learn(step, credited(learner, image_groups(image_records(config["model"]["path"], step))))
    return collect(learner.policy.weights([0], BUCKET_BYTES))


@pytest.mark.sweep
def test_a_sharded_optimizer_moves_the_tower_as_a_whole_one_does(tiny_vision_model):
    model = {"model": {"path": tiny_vision_model("qwen3_vl"), "vision": "trained"}}
    whole, *sharded = (
        on_layout(
            config := replay_config("", parallel=each, optimizer={"lr": 1e-2, "eps": 1e-3}) | model,
            _two_adam_steps,
            config,
        )[0]
        for each in ({}, {"data": 2, "tensor": 2, **OVERLAPPED}, {"context": 2, "pipeline": 2})
    )
    for weights in sharded:
        torch.testing.assert_close(weights, whole, atol=1e-4, rtol=0)


def _refusal(build, config, records):
    learner = build(config)
    with pytest.raises(InputError) as raised:
        learner.learn(1, credited(learner, image_groups(records)))
    return str(raised.value)


def test_a_model_that_cannot_take_the_images_is_named(tiny_vision_model, tiny_model):
    folder = tiny_vision_model("qwen2_5_vl")
    records = image_records(folder)
    smaller = replay_config(folder, data={"processor_kwargs": {"max_pixels": 4 * 64}})
    assert "has 8 placeholders in its row, but the processor" in on_layout(smaller, _refusal, smaller, records)[0]
    blind = replay_config(tiny_model("qwen2", vocab_size=265))
    assert "has no vision tower" in on_layout(blind, _refusal, blind, records)[0]
