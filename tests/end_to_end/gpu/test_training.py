"""Whole models on the device's own kernels, and a whole run in bfloat16."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from tests.support.gpu import DEVICE
from tests.support.gpu.host_reads import no_host_reads
from tests.support.gpu.training import KERNELS, assert_gradients_match, gradients_of, one_gpu_is_too_few
from tests.support.layouts import credited_records, learners
from tests.support.recorded import merged, replay_config, skewed_records, write_jsonl
from tests.support.runs import Run, write_config
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_EXPERTS, GEMMA4_SMALL, WIDE_HEADS

OVERLAPPED_EXPERTS = {"expert": 2, "tensor": 2, "sequence": True, "overlap_grad_reduce": True}


@pytest.mark.parametrize(
    ("family", "dtype", "sections"),
    [
        ("qwen2", "float32", {"algorithm": {"entropy_coef": 0.01}}),
        ("qwen3", "float32", {"algorithm": {"objective": "gspo"}, "train": {"recompute": "full"}}),
        ("qwen3_moe", "float32", {}),
        *((family, "float32", {}) for family in ("deepseek_v3", "gemma3_text", "gpt_oss", "qwen3_5_moe_text")),
        ("qwen3_5_text", "float32", {"train": {"micro_batch_tokens": 20, "recompute": "full"}}),  # held on the host
        ("llama", "bfloat16", {"model": {"float32_logits": True}}),
        pytest.param("qwen3", "float32", {"parallel": {"context": 2}}, marks=one_gpu_is_too_few),
        pytest.param("qwen2", "float32", {"parallel": {"tensor": 2, "pipeline": 2}}, marks=one_gpu_is_too_few),
        pytest.param("qwen3_moe", "float32", {"parallel": OVERLAPPED_EXPERTS}, marks=one_gpu_is_too_few),
    ],
)
def test_gradients_match_float64(tiny_model, family, dtype, sections):
    config = merged(replay_config(tiny_model(family)), {"model": {"dtype": dtype}}, KERNELS, sections)
    assert_gradients_match(config, 1e-4 if dtype == "float32" else 0.15)


@pytest.mark.skipif(DEVICE == "cuda", reason="there the test above runs them")
@pytest.mark.triton
@pytest.mark.parametrize(("family", "changes"), swept_after(1, [("gpt_oss", {"layer_types": None}), ("qwen3_moe", {})]))
def test_a_whole_model_on_the_triton_kernels(tiny_model, family, changes):
    config = replay_config(tiny_model(family, num_hidden_layers=1, **changes), train={"kernels": "triton"})
    assert_gradients_match(config)


@pytest.mark.triton
@pytest.mark.sweep
def test_all_of_gemma_4_on_the_triton_kernels(tiny_model):
    layers = {"num_hidden_layers": 2, "layer_types": ("full_attention",) * 2, "num_kv_shared_layers": 1}
    folder = tiny_model("gemma4_text", **GEMMA4_SMALL | GEMMA4_EXPERTS | layers)
    config = replay_config(folder, train={"kernels": "triton"})
    assert_gradients_match(merged(config, {"model": {"dtype": "float32"}}))


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_moe", *["deepseek_v3", "gpt_oss", "qwen3_5_moe_text"] * (DEVICE == "cuda")])
def test_bfloat16_experts_pass_verify(tiny_model, tmp_path, family):
    """Its reference follows the trainer's routing, which rounding changes. On CPU, tests/verify has the others."""
    many = {"num_experts": 32, "num_experts_per_tok": 4} if family == "qwen3_moe" else {}
    wide = WIDE_HEADS if family == "qwen3_5_moe_text" else {}
    config = merged(replay_config(tiny_model(family, **many, **wide), tmp_path, tmp_path / "run"), KERNELS)
    assert (
        main(["verify", write_config(merged(config, {"model": {"dtype": "bfloat16"}})), *["--full"] * bool(many)]) == 0
    )


@pytest.mark.parametrize(
    ("family", "sections"),
    [("llama", {}), ("qwen3_moe", {"algorithm": {"objective": "gspo"}, "parallel": {"overlap_grad_reduce": True}})],
)
def test_no_product_is_rounded_to_bfloat16_on_its_way_into_a_gradient(tiny_model, family, sections):
    """With one micro-batch, a gradient that had been rounded would still be a bfloat16 number."""
    config = merged(replay_config(tiny_model(family, tie_word_embeddings=False)), KERNELS, sections)
    config = merged(config, {"model": {"dtype": "bfloat16"}, "train": {"micro_batch_tokens": 1000}})
    for name, gradient in gradients_of(config).items():
        if gradient.ndim == 2 and "embed" not in name:
            assert (gradient != gradient.bfloat16()).float().mean() > 0.9, name


class CountOperators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


def test_the_operators_of_a_step_do_not_grow_with_the_experts(tiny_model):
    counts = set()
    for experts in (8, 64):
        config = merged(replay_config(tiny_model("qwen3_moe", num_experts=experts)), KERNELS)
        with learners(parse_config(config).parallel) as build:
            learner = build(config)
            learner.learn(1, credited_records(learner, skewed_records()))
            with CountOperators() as operators:
                learner.learn(2, credited_records(learner, skewed_records()))
        counts.add(operators.count)
    assert len(counts) == 1


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [
        ("qwen3", {}),
        ("qwen3", {"objective": "gspo"}),
        ("qwen3_moe", {"router_aux_coef": 0.1}),
        ("deepseek_v3", {"router_replay": "trainer", "epochs": 2}),
        ("gpt_oss", {}),
        ("qwen3_5_moe_text", {}),
    ],
)
def test_the_host_never_waits_inside_a_micro_batch(tiny_model, family, algorithm):
    algorithm = algorithm | {"kl_coef": 0.1, "entropy_coef": 0.01}
    config = merged(
        replay_config(tiny_model(family), algorithm=algorithm), KERNELS, {"train": {"micro_batch_tokens": 30}}
    )
    with learners(parse_config(config).parallel) as build:
        learner = build(config)
        learner.learn(1, credited_records(learner, skewed_records()))  # kernels load and compile
        run, held = learner.policy.run, []

        def watched(batches, *args, **options):
            held.extend(batch.is_held for batch in batches)
            with no_host_reads():
                return run(batches, *args, **options)

        learner.policy.run = watched
        learner.learn(2, credited_records(learner, skewed_records(groups=3)))
    assert any(held)


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x.tolist()])
def test_a_wait_would_be_noticed(read):
    ones = torch.ones(3, device=DEVICE)
    with pytest.raises((AssertionError, RuntimeError), match="synchroniz"), no_host_reads():
        read(ones)


def test_a_bfloat16_run_learns_and_resumes(tiny_model, tmp_path):
    config = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": tiny_model("qwen3"), "dtype": "bfloat16"},
        "data": {"train": write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "so " * n + "go"} for n in range(8)])},
        "rewards": [{"function": "tests.support.custom:high_tokens"}],
        "rollout": {"prompts_per_step": 4, "group_size": 8, "max_new_tokens": 8},
        "optimizer": {"lr": 1e-2, "eps": 1e-4},
    }
    for steps in (12, 16):
        megatron_grpo.train(merged(config, KERNELS, {"train": {"steps": steps, "micro_batch_tokens": 200}}))
    run = Run(config)
    rewards = run.column("reward")
    assert run.column("step") == list(range(1, 17))
    assert rewards[0] < 0.65
    assert min(rewards[12:]) > 0.75
    assert set(run.column("logprob_gap")) == {0}
    assert {tensor.dtype for tensor in run.weights.values()} == {torch.bfloat16}
