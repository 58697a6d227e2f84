"""Transformer Engine's layers, optimizer and cross-entropy. On CPU, tests/support/gpu/stand_ins provides it."""

import logging
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import megatron_grpo
from megatron_grpo.config import parse_config
from megatron_grpo.kernels import fused_linear_policy_loss
from megatron_grpo.kernels.head.chunks import Softmax, fused_linear_logprobs
from megatron_grpo.parallel.world import join_world
from tests.support import oracle
from tests.support.gpu import DEVICE
from tests.support.gpu.training import assert_gradients_match, gradients_of, launch, one_gpu_is_too_few
from tests.support.head import assert_gradients_close, exact, inputs
from tests.support.layouts import learners
from tests.support.recorded import merged, replay_config, skewed_records, write_jsonl
from tests.support.runs import Run, write_config
from tests.support.tiny import GEMMA4_EXPERTS, GEMMA4_SMALL

pytestmark = pytest.mark.te

TE = {"model": {"layers": "transformer_engine", "dtype": "float32"}}
ON_TORCH = {"train": {"kernels": "torch"}}


@pytest.mark.parametrize(
    ("family", "changes", "sections"),
    [
        ("qwen2", {}, {}),
        ("qwen2", {}, {"train": {"micro_batch_tokens": 20}}),  # the first forward pass is a held prefix's
        ("qwen3", {}, {"train": {"recompute": "full"}}),
        ("qwen3_moe", {}, {}),
        ("deepseek_v3", {}, {}),
        ("gemma3_text", {}, {}),
        ("gemma4_text", GEMMA4_SMALL | GEMMA4_EXPERTS, {}),
        ("gpt_oss", {}, {}),
        ("granitemoehybrid", {"attention_bias": True}, {}),
        ("llama", {"attention_bias": True}, {"train": {"recompute": "selective"}}),
        ("llama", {"mlp_bias": True}, {"train": {"recompute": "selective"}}),
        pytest.param("qwen3", {}, {"parallel": {"tensor": 2, "sequence": True}}, marks=one_gpu_is_too_few),
        pytest.param("qwen2", {}, {"parallel": {"pipeline": 2}}, marks=one_gpu_is_too_few),
        pytest.param("qwen3_moe", {}, {"parallel": {"expert": 2}}, marks=one_gpu_is_too_few),
    ],
)
def test_gradients_arrive_under_their_hugging_face_names(tiny_model, family, changes, sections):
    assert_gradients_match(merged(replay_config(tiny_model(family, **changes)), TE, ON_TORCH, sections))


@pytest.mark.parametrize(
    ("layers", "linear"), [("local", "WeightHolder"), ("transformer_engine", "TELayerNormColumnParallelLinear")]
)
def test_the_layers_are_a_choice_and_the_fused_optimizer_is_not(tiny_model, layers, linear):
    config = merged(replay_config(tiny_model("qwen3")), {"model": {"layers": layers}})
    with learners(parse_config(config).parallel) as build:
        policy = build(config).policy
        assert type(policy.chunks[0].decoder.layers[0].parts["qkv"]).__name__ == linear
        assert [type(part.optimizer).__name__ for part in policy.optimizer._active] == ["FusedAdam"]


def test_its_layers_add_weight_gradients_in_float32(tiny_model):
    config = merged(replay_config(tiny_model("qwen3")), TE, ON_TORCH, {"model": {"dtype": "bfloat16"}})
    for name, gradient in gradients_of(config).items():
        if name.endswith("proj.weight"):
            assert (gradient != gradient.bfloat16()).float().mean() > 0.9, name


@pytest.fixture
def replay(tiny_model, tmp_path):
    steps = [skewed_records(step) for step in (1, 2, 3)]
    path = write_jsonl(tmp_path / "rollouts.jsonl", [record for records in steps for record in records])
    sections = {"optimizer": {"lr": 3e-3, "eps": 1e-4, "max_grad_norm": None}, "checkpoint": {"every": 2}}
    return steps, merged(replay_config(tiny_model("qwen2"), path, tmp_path / "run", **sections), TE, ON_TORCH)


def test_a_checkpoint_resumes_on_the_other_layers_and_exports_what_adam_would(replay, caplog):
    steps, config = replay
    with caplog.at_level(logging.INFO, "megatron_grpo"):
        megatron_grpo.train(merged(config, {"train": {"steps": 2}}))
        megatron_grpo.train(merged(config, {"train": {"steps": 3}, "model": {"layers": "local"}}))
    assert "resuming from" in caplog.text
    assert "using the fused optimizers of transformer_engine" in caplog.text
    model = oracle.load(config["model"]["path"])
    adam = torch.optim.Adam(model.parameters(), lr=3e-3, eps=1e-4)
    for records in steps:
        oracle.train_step(model, None, records, {}, optimizer=adam.step)
    assert oracle.worst_error(Run(config).weights, oracle.hub_tensors(model))[0] < 1e-4


def _cross_entropy_errors(vocab_size, entropy_coef, cap):
    with join_world() as world:
        hidden, weight, targets, advantages, weights = inputs(11, 8, 48)
        targets %= vocab_size
        leaves, logprobs, entropy = exact(hidden, weight[:vocab_size], targets, 0.7, cap)
        (weights * (-advantages * logprobs - entropy_coef * entropy)).sum().backward()
        expected = torch.nn.functional.pad(leaves[1].grad, (0, 0, 0, 48 - vocab_size)).chunk(world.size)[world.rank]
        hidden, shard = (x.detach().to(DEVICE).requires_grad_() for x in (hidden, weight.chunk(world.size)[world.rank]))

        from megatron_grpo.kernels.head import te_cross_entropy

        real = te_cross_entropy.parallel_cross_entropy
        with mock.patch.object(te_cross_entropy, "parallel_cross_entropy", wraps=real) as called:
            output = fused_linear_policy_loss(
                *(hidden, shard, *(x.to(DEVICE) for x in (targets, advantages, weights))),
                temperature=0.7,
                logit_cap=cap,
                entropy_coef=entropy_coef,
                vocab_size=vocab_size,
                group=dist.group.WORLD,
                chunk_tokens=6,
                kernels="transformer_engine",
            )
        output.loss.backward()
        assert called.call_count == 4  # two chunks, each for its log-probs and for its gradient
        pairs = (output.logprobs, logprobs), (output.entropy, entropy), (hidden.grad, leaves[0].grad)
        return [(ours.cpu() - theirs).abs().max().item() for ours, theirs in (*pairs, (shard.grad, expected))]


@pytest.mark.parametrize(
    ("ranks", "vocab_size", "entropy_coef", "cap"),
    [
        (1, 48, 0.0, None),
        (1, 45, 0.1, 1.5),
        pytest.param(3, 29, 0.1, None, marks=one_gpu_is_too_few, id="one-shard-is-all-padding"),
    ],
)
def test_cross_entropy(ranks, vocab_size, entropy_coef, cap):
    for errors in launch(ranks, _cross_entropy_errors, vocab_size, entropy_coef, cap):
        assert all(error < 1e-5 for error in errors), errors


def test_cross_entropy_on_the_recomputing_path_in_bfloat16():
    hidden, weight, targets, _, _ = inputs(9, 16, 50, dtype=torch.bfloat16)
    hidden, weight = (x.detach().to(DEVICE).requires_grad_() for x in (hidden, weight))
    leaves, expected, _ = exact(hidden, weight, targets.to(DEVICE))
    logprobs, _ = fused_linear_logprobs(hidden, weight, targets.to(DEVICE), Softmax(kernels="transformer_engine"))
    (logprobs.sum() + expected.sum()).backward()
    assert_gradients_close((hidden, weight), leaves, 3e-2)


@pytest.mark.skipif(DEVICE == "cuda", reason="it needs the bare metapackage of `make test-te`")
def test_the_bare_metapackage_and_the_wrong_apex_leave_the_default_layers_working(replay, tmp_path):
    (tmp_path / "apex").mkdir()
    (tmp_path / "apex" / "__init__.py").write_text("raise NameError('unicode')")  # PyPI's is for Python 2
    config = write_config(merged(replay[1], {"model": {"layers": "local"}}))
    result = subprocess.run(
        [sys.executable, "-m", "megatron_grpo", "train", config],
        env=os.environ | {"PYTHONPATH": f"{os.environ['TE_SOURCE']}:{tmp_path}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert (
        "not using transformer_engine, which is installed but does not import (RuntimeError: Found empty"
        in result.stderr
    )
    assert "not using apex, which is the unrelated package" in result.stderr
