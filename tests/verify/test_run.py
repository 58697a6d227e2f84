"""`verify` passes a sound run, and catches each planted fault."""

import re

import pytest
import torch
import yaml

from megatron_grpo.cli.main import main
from tests.support.layouts import OVERLAPPED
from tests.support.ranks import Job
from tests.support.recorded import merged
from tests.support.sweep import swept_after


def missing_tp_reduction():
    from megatron_grpo.kernels.head.chunks import HeadPass

    HeadPass.gradients = lambda head: (head._grad_hidden, head._grad_weight)


def missing_norm_reduction():
    from megatron_grpo.backend import policy

    finalize = policy._finalize_gradients
    policy._finalize_gradients = lambda partial_sums, *args, **options: finalize({}, *args, **options)


def doubled_cp_factor():
    from megatron_grpo.backend import policy

    finalize = policy.finalize_model_grads

    def finalize_and_double(modules, *args, **kwargs):
        finalize(modules, *args, **kwargs)
        for module in modules:
            module.scale_gradients(torch.tensor(2.0))

    policy.finalize_model_grads = finalize_and_double


def mean_of_micro_batch_means():
    from megatron_grpo.learner import learner

    prepare = learner.prepare_update_batches

    def prepare_naively(groups, config, model, ranks, *rest):
        parts = prepare(groups, config, model, ranks, *rest)
        for tokens in parts[0].tokens:
            tokens.weights.fill_(1 / (max(1, len(tokens.weights)) * len(parts[0].tokens) * ranks.layout.data))
        return parts

    learner.prepare_update_batches = prepare_naively


def tensor_dropped_by_the_engine():
    from megatron_grpo.engines.embedded import EmbeddedEngine

    load = EmbeddedEngine.load_weights

    def load_all_but_one(engine, buckets, version):
        buckets = list(buckets)
        for bucket in buckets:
            bucket.tensors().get("model.layers.0.self_attn.k_proj.weight", torch.zeros(0)).zero_()
        load(engine, buckets, version)

    EmbeddedEngine.load_weights = load_all_but_one


def tensor_dropped_from_the_stream():
    from megatron_grpo.sync import gather

    plan = gather.plan_buckets
    gather.plan_buckets = lambda shapes, *args: plan(
        {k: v for k, v in shapes.items() if "0.self_attn.k_proj.w" not in k}, *args
    )


def weights_not_gathered():
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup

    _ParamAndGradBucketGroup.start_param_sync = lambda *args, **kwargs: None


def one_rank_does_not_step():
    from megatron_grpo.backend.policy import Policy

    step = Policy.step
    Policy.step = lambda policy, lr, norm: step(policy, lr * policy.ranks.is_first, norm)


def worst_experts_chosen():
    from megatron_grpo.models.layers import Router

    Router._within_best_groups = lambda router, merits: -merits


def one_expert_without_gradient():
    from megatron_grpo.kernels.choice import choose_kernels

    def add_all_but_one(add):
        return lambda totals, *args: (add(totals, *args), totals[1].zero_())

    for dtype in (torch.float32, torch.bfloat16):
        kernels = choose_kernels("auto", "cpu", dtype)
        vars(kernels)["add_grouped_product_"] = add_all_but_one(kernels.add_grouped_product_)


def at_most_one_layer_loaded():
    from megatron_grpo.verify.plain.model import PlainModel

    run = PlainModel._run

    def check_and_run(model, *args):
        assert sum(any(not p.is_meta for p in layer.parameters()) for layer in model._layers) == 1
        return run(model, *args)

    PlainModel._run = check_and_run


def _verify(path, fault, flags):
    torch.manual_seed(torch.seed())  # the ranks' shrunken models must agree without a shared global seed
    if fault:
        fault()
    return main(["verify", path, *flags])


def verify(tmp_path, folder, size, sections, fault=None, flags=()):
    base = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": folder},
        "data": {"train": "generated:addition"},
        "rewards": [{"function": "addition_sentence"}],
    }
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(merged(base, sections)))
    outcome = Job(size, _verify, str(tmp_path / "config.yaml"), fault, flags).wait()
    print(outcome.output)
    assert not (tmp_path / "run").exists()
    return max(outcome.codes) or outcome.results[0], outcome.output


LAYOUT = {"tensor": 2, "context": 2, "sequence": True}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "parallel", "algorithm"),
    swept_after(
        1,
        [
            ("qwen3", LAYOUT, {"kl_coef": 0.1, "entropy_coef": 0.01}),
            ("qwen2", {"pipeline": 2}, {"objective": "gspo", "reduction": "prompt_mean", "whiten_advantages": "step"}),
            ("qwen3_moe", {"expert": 2, "pipeline": 2}, {"router_aux_coef": 0.1, "reduction": "constant"}),
            ("granitemoehybrid", LAYOUT, {"kl_coef": 0.1, "entropy_coef": 0.01}),
        ],
    ),
    ids=["tp-cp", "pp-dp", "pp-ep", "granite"],
)
def test_a_sound_run_passes(tmp_path, tiny_model, family, parallel, algorithm, dtype):
    sections = {"parallel": parallel, "algorithm": algorithm, "model": {"dtype": dtype}}
    code, output = verify(tmp_path, tiny_model(family), 4, sections)
    assert code == 0
    assert len(re.findall(r"  ok\b", output)) == (8 if family == "qwen3_moe" else 7)
    if (family, dtype) == ("qwen2", "bfloat16"):
        assert re.search(r"log-prob gap +0.0e\+00 +0.0e\+00 +ok +(\d+) of \1 bit for bit\n", output)
    assert "worst gradients" in output


@pytest.mark.sweep
@pytest.mark.parametrize(
    "sections",
    [
        {"parallel": LAYOUT | {"expert": 4, "expert_tensor": 1}, "optimizer": {"offload": True, "weight_decay": 0.1}},
        {"parallel": {"pipeline": 2, "virtual_pipeline": 2, **OVERLAPPED}, "train": {"share_prompts": False}},
    ],
    ids=["tp-cp-ep", "pp-dp"],
)
def test_a_full_model_of_many_experts_passes_in_bfloat16_a_layer_at_a_time(tmp_path, tiny_model, sections):
    """Rounding sends some of its tokens to other experts than in float32, and some experts get hardly any."""
    folder = tiny_model("qwen3_moe", num_experts=32, num_experts_per_tok=4)
    sections = merged(sections, {"model": {"dtype": "bfloat16", "float32_logits": True}})
    code, output = verify(tmp_path, folder, 4, sections, at_most_one_layer_loaded, ["--full"])
    assert code == 0
    assert float(re.search(r"routing +(\S+)", output)[1]) > 1e-6


def test_the_full_model_passes_and_a_tight_tolerance_fails(tmp_path, tiny_model):
    assert verify(tmp_path, tiny_model("mistral"), 1, {"optimizer": {"name": "sgd"}}, flags=["--full"])[0] == 0
    assert verify(tmp_path, tiny_model("mistral"), 1, {}, flags=["--full", "--tolerance", "1e-12"])[0] == 1


@pytest.mark.parametrize("dtype", swept_after(1, ["float32", "bfloat16"]))
@pytest.mark.parametrize(
    ("fault", "parallel", "sign"),
    [
        (missing_tp_reduction, {"tensor": 2}, r"gradients .*MISMATCH"),
        (missing_norm_reduction, {"tensor": 2}, r"gradients .*MISMATCH +4 of .*[qk]_norm"),
        (doubled_cp_factor, {"context": 2}, r"gradient norm .*MISMATCH"),
        (mean_of_micro_batch_means, {}, r"gradients .*MISMATCH"),
        (weights_not_gathered, {}, r"mismatch in: optimizer step\n"),
        (one_rank_does_not_step, {"tensor": 2}, r"optimizer step .*MISMATCH .* on rank 1"),
        (worst_experts_chosen, {"expert": 2}, r"routing .*MISMATCH"),
        (one_expert_without_gradient, {"expert": 2}, r"gradients .*MISMATCH .*experts\.[13]"),
        (tensor_dropped_by_the_engine, {"tensor": 2}, r"engine log-probs .*MISMATCH"),
        (tensor_dropped_from_the_stream, {"tensor": 2}, r"without model.layers.0.self_attn.k_proj.weight"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_caught(tmp_path, tiny_model, fault, parallel, sign, dtype):
    folder = tiny_model("qwen3_moe" if "expert" in parallel else "qwen3")
    code, output = verify(tmp_path, folder, 2, {"parallel": parallel, "model": {"dtype": dtype}}, fault)
    assert code == 1
    assert re.search(sign, output)


def engine_rounds_otherwise():
    from megatron_grpo.engines.embedded import step

    exact = step.logprobs_of
    step.logprobs_of = lambda statistics: exact(statistics).nextafter(statistics.new_zeros(()))


@pytest.mark.parametrize(("fault", "result"), [(None, "ok"), (engine_rounds_otherwise, "MISMATCH")])
def test_a_dense_model_in_bfloat16_must_agree_to_the_last_bit(tmp_path, tiny_model, fault, result):
    sections = {"parallel": {"context": 2}, "model": {"dtype": "bfloat16"}, "rollout": {"temperature": 0.7}}
    code, output = verify(tmp_path, tiny_model("qwen3"), 2, sections | {"lora": {"rank": 4}}, fault)
    assert code == bool(fault)
    assert re.search(rf"log-prob gap +\S+ +0.0e\+00 +{result}", output)
