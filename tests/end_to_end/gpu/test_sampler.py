"""The embedded engine beside the trainer whose weights it reads, and as a GPU runs it: in graphs, a step ahead."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from megatron_grpo.config import parse_config
from megatron_grpo.engines.embedded import engine as engine_module
from megatron_grpo.engines.embedded import memory_budget, step, weights
from megatron_grpo.engines.embedded.graphs import Graphs
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.learner.scoring import score_tokens
from megatron_grpo.records import Request, Row, Sampling
from megatron_grpo.session.assembly import Assembly
from megatron_grpo.session.models import open_policy
from tests.support import oracle
from tests.support.embedded import assert_sampled_from, complete, rest
from tests.support.gpu import DEVICE
from tests.support.hub_folders import gpt_oss_in_mxfp4
from tests.support.layouts import credited_records, learners
from tests.support.recorded import merged, replay_config, skewed_records
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_SMALL

ON_GPU = DEVICE == "cuda"
WIDE = {"hidden_size": 256, "intermediate_size": 2048}  # so that the libraries have sums to split


@contextmanager
def serving(folder, *changes):
    """A learner, and an engine that is connected to it as in a run."""
    live = {"rollout": {"engine": "torch", "replay_path": None}, "data": {"train": "generated:addition"}}
    values = merged(replay_config(folder), live, {"rewards": [{"function": "addition_sentence"}]}, *changes)
    config = parse_config(values)
    with learners(config.parallel) as build, ExitStack() as stack:
        learner, source = build(values), open_policy(config, None, weights=True)
        served = Assembly(config, source, learner.policy.ranks, stack).serving(512)
        served.connect(learner.policy.weights, learner)
        yield learner, served.engine, served


def groups(sizes, prompt_tokens, new_tokens):
    prompts = np.random.default_rng(0).integers(3, 260, (len(sizes), prompt_tokens))
    prompts[:, : prompt_tokens // 3] = 7
    return [
        Request("a", prompt, Sampling(new_tokens - index % 3, 0.8, frozenset(range(0, 260, 30))), 100 * number + index)
        for number, (prompt, size) in enumerate(zip(prompts.tolist(), sizes, strict=True))
        for index in range(size)
    ]


def gaps(learner, requests, completions):
    rows = [Row.from_ids(request.prompt_ids, done.ids) for request, done in zip(requests, completions, strict=True)]
    scored = torch.cat(score_tokens(learner.policy, learner.config, rows, 0.8))
    return (scored - torch.tensor([logprob for done in completions for logprob in done.logprobs])).abs()


@pytest.mark.parametrize(
    ("family", "sections"),
    [
        ("qwen2", {}),
        ("qwen3", {"lora": {"rank": 5}, "train": {"recompute": "full"}}),
        ("qwen2", {"lora": {"rank": 5}, "model": {"quantize": "nf4"}}),
        ("gemma3_text", {"model": {"float32_logits": True}}),
        ("gemma4_text", {}),
        ("granite", {"train": {"micro_batch_tokens": 50}}),
        ("phi3", {"train": {"share_prompts": False}}),
    ],
)
def test_in_bfloat16_the_trainer_gives_the_samplers_bits_at_any_size_of_batch(tiny_model, family, sections):
    changes = {"model": {"dtype": "bfloat16"}, "optimizer": {"lr": 1e-3}}, sections
    sizes = [[1], [5, 8, 2], *[[8] * 12, [8] * 40] * ON_GPU]
    shape = GEMMA4_SMALL | {"attention_k_eq_v": True} if family == "gemma4_text" else {}
    with serving(tiny_model(family, **WIDE, **shape, num_attention_heads=4), *changes) as (learner, engine, served):
        learner.learn(1, credited_records(learner, skewed_records(groups=2)))  # so that an adapter adds something
        for requests in (groups(each, 400 if ON_GPU else 40, 12) for each in sizes):
            with served.sampling_at(1):
                completions = complete(engine, requests)
            assert not gaps(learner, requests, completions).any()


@pytest.mark.parametrize(
    ("lora", "quantize"), [({}, "none"), ({"rank": 3}, "none"), ({"rank": 3}, "nf4")], ids=["whole", "lora", "nf4"]
)
@pytest.mark.parametrize("lag", [0, 1])
def test_the_engine_copies_only_what_training_changes_while_it_samples(tiny_model, lag, lora, quantize):
    sections = {"lora": lora, "rollout": {"lag": lag}, "optimizer": {"lr": 1e-2}}
    sections["model"] = {"dtype": "float32", "quantize": quantize}
    with serving(tiny_model("glm4_moe"), sections, {"algorithm": {"importance": "none"}}) as (learner, engine, served):
        policy, requests = learner.policy, groups([2], 9, 5)
        for version in (0, 1):
            with served.sampling_at(version):
                assert all(each.nbytes() for each in learner.offloader.gradient_storages()) == bool(lag)
                completions = complete(engine, requests)
            assert gaps(learner, requests, completions).max() < 1e-4
            own = engine._weights.tensors
            copied = {name for name, each in (policy.base | policy.factors).items() if not each.is_set_to(own[name])}
            assert copied == set(policy.parameters if lag else ())
            assert bool(engine._batch._cache.slots.size) == bool(lag)
            learner.learn(version + 1, credited_records(learner, skewed_records(groups=2)))
            assert gaps(learner, requests, completions).max() > 1e-3


def test_an_engine_that_needs_the_stream_gets_only_the_adapter_again(tiny_model):
    sections = {"lora": {"rank": 3}, "rollout": {"lag": 1}, "optimizer": {"lr": 1e-2}, "model": {"dtype": "float32"}}
    with serving(tiny_model("gpt_oss"), sections, {"algorithm": {"importance": "none"}}) as (learner, engine, served):
        learner.whole_weights, requests = lambda: None, groups([2], 9, 5)  # as under TP
        for version, forms in enumerate((["base", "adapter"], ["adapter"])):
            assert engine.wanted_forms() == forms
            with served.sampling_at(version):
                completions = complete(engine, requests)
            assert gaps(learner, requests, completions).max() < 1e-4
            learner.learn(version + 1, credited_records(learner, skewed_records(groups=2)))
            assert gaps(learner, requests, completions).max() > 1e-3


def test_an_engine_with_a_quantized_base_of_its_own_reads_the_files_once(tiny_model):
    sections = {"lora": {"rank": 3}, "model": {"dtype": "float32", "quantize": "nf4"}}
    with serving(tiny_model("glm4_moe"), sections) as (learner, engine, served):
        learner.whole_weights, requests = lambda: None, groups([2], 9, 5)  # as under TP
        for version in (0, 1):
            with (
                mock.patch.object(weights, "read_shard", wraps=weights.read_shard) as read,
                served.sampling_at(version),
            ):
                completions = complete(engine, requests)
            assert read.called == (version == 0)
            assert gaps(learner, requests, completions).max() < 1e-4
            assert all(torch.equal(engine._weights.tensors[name], each) for name, each in learner.policy.base.items())
            served.free_embedded_engine()
            assert all(each.is_cpu for each in engine._weights._kept.values())


def test_with_a_lag_no_capture_begins_while_the_trainer_may_use_the_device(tiny_model, monkeypatch):
    captures = []

    def capture(work):
        captures.append(work)
        outputs = work()
        return lambda: [old.copy_(new) for old, new in zip(outputs, work(), strict=True)], outputs

    monkeypatch.setattr(engine_module, "_pace", lambda device, kernels: (Graphs(device, capture), 1))
    with serving(tiny_model(), {"rollout": {"lag": 1}}) as (_, engine, served):
        with served.sampling_at(0):
            pass
        complete(engine, groups([2], 9, 9))
        assert not captures
        with served.waiting():
            complete(engine, groups([2], 9, 9))
        assert len(captures) == 1
        engine.loop.run(rest(engine))
        complete(engine, groups([2], 9, 9))
        assert len(engine._batch._steps._graphs._captured) == 1  # it serves the next step too, while that trains


@pytest.mark.skipif(ON_GPU, reason="it imitates one")
def test_with_a_lag_the_cache_leaves_training_room_for_its_longest_prompt(tiny_model, monkeypatch):
    with serving(tiny_model(), {"rollout": {"lag": 1, "max_new_tokens": 12}, "train": {"micro_batch_tokens": 50}}) as (
        learner,
        engine,
        _,
    ):
        assert engine._budget.reserved == learner.planned_bytes(500) > 1.5 * learner.planned_bytes(0)
    gib = 2**30
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 * gib))
    monkeypatch.setattr(memory_budget, "usable_bytes", lambda device: 68 * gib)
    for free, reserved, expected in ((50, 0, 50), (50, 60, 8), (50, 70, 4), (2, 70, 2)):
        monkeypatch.setattr(memory_budget, "free_bytes", lambda device, free=free: free * gib)
        limits = replace(engine._budget, device=torch.device("cuda"), reserved=reserved * gib).measure(2**10)
        assert limits == (1024, pytest.approx(expected * 2**20, rel=0.02))


@pytest.fixture
def graphs(monkeypatch):
    """The sizes of all steps, and those that ran as Python. Stretches are short, so that short rows have several."""
    monkeypatch.setattr("megatron_grpo.kernels.attention.triton_forward.STRETCH", 64)
    monkeypatch.setattr("megatron_grpo.kernels.attention.triton_forward._SHARED_FROM", 16)
    if not ON_GPU:
        from tests.support.gpu.recorded_graphs import RecordedGraphs

        monkeypatch.setattr(engine_module, "_pace", lambda device, kernels: (Graphs(device, RecordedGraphs()), 1))
        monkeypatch.setattr(step, "PADDED_ROW_COUNTS", (4,))  # the interpreter is slow
    counts = {"launch": 0, "_compute": 0}
    for name in counts:

        def counted(*args, name=name, real=getattr(step.StepLauncher, name)):  # noqa: B008
            counts[name] += 1
            return real(*args)

        monkeypatch.setattr(step.StepLauncher, name, counted)
    return counts


def two_layers(family):
    kinds = {"gpt_oss": "sliding_attention", "qwen3_5_moe_text": "linear_attention"}
    types = {"layer_types": (kinds[family], "full_attention")} if family in kinds else {}
    return {"num_hidden_layers": 2, **types}


@pytest.mark.triton
@pytest.mark.parametrize(
    "family", swept_after(1, ["qwen3_5_moe_text", "deepseek_v3", "gpt_oss", *["qwen3", "gemma3_text"] * ON_GPU])
)
def test_each_family_decodes_in_graphs(tiny_model, graphs, family):
    folder = tiny_model(family, **{} if ON_GPU else two_layers(family))
    sections = {"model": {"dtype": "float32"}, "train": {"kernels": "triton"}}
    with serving(folder, sections) as (_, engine, served), served.sampling_at(0):
        requests = groups([9, 20, 3], 100, 100) if ON_GPU else groups([3], 18, 6)
        completions = complete(engine, requests)
        requests.append(replace(requests[0], prompt_ids=[*requests[0].prompt_ids, *completions[0].ids, 8, 9]))
        completions += complete(engine, requests[-1:])
    assert_sampled_from({0: oracle.load(folder)}, requests, completions, 3e-4)
    assert graphs["_compute"] < graphs["launch"]


@pytest.mark.triton
def test_quantized_experts_decode_in_graphs(tiny_model, graphs, tmp_path):
    plain = tiny_model("gpt_oss", intermediate_size=32, **{} if ON_GPU else two_layers("gpt_oss"))
    folder, twin = gpt_oss_in_mxfp4(plain, tmp_path / "mxfp4")
    sections = {"model": {"dtype": "float32", "quantize": "stored"}, "train": {"kernels": "triton"}}
    with (
        serving(folder, sections, {"lora": {"rank": 2, "targets": ["v_proj"]}}) as (_, engine, served),
        served.sampling_at(0),
    ):
        completions = complete(engine, requests := groups([9, 20, 3], 100, 100) if ON_GPU else groups([2], 9, 5))
    assert_sampled_from({0: oracle.load(twin)}, requests, completions, 3e-4)
    assert graphs["_compute"] < graphs["launch"]


@pytest.mark.triton
@pytest.mark.parametrize("quantize", swept_after(1 + ON_GPU, ["none", "nf4"]))
def test_graphs_give_the_bits_of_the_trainers_triton_kernels(tiny_model, graphs, quantize):
    """A row's keys are read with its group's, then by itself, and then ahead in a stretch of their own."""
    sections = {
        "model": {"dtype": "bfloat16", "quantize": quantize},
        "train": {"kernels": "triton"},
        "lora": {"rank": 4, "targets": ["v_proj"]},
    }
    with serving(tiny_model("qwen3", num_hidden_layers=1), sections) as (learner, engine, served):
        for factor in learner.policy.factors.values():
            factor.data.normal_(std=0.1)
        requests = [replace(each, sampling=Sampling(8, 0.8, frozenset())) for each in groups([2], 125, 8)]
        with served.sampling_at(0):
            completions = complete(engine, requests)
        assert not gaps(learner, requests, completions).any()
    assert graphs["_compute"] < graphs["launch"]


@pytest.mark.triton
@pytest.mark.sweep
def test_graphs_give_those_bits_with_capped_logits_and_borrowed_keys(tiny_model, graphs):
    shape = GEMMA4_SMALL | {"num_hidden_layers": 2, "layer_types": ("full_attention",) * 2, "num_kv_shared_layers": 1}
    sections = {"model": {"dtype": "bfloat16"}, "train": {"kernels": "triton"}}
    with serving(folder := tiny_model("gemma4_text", **shape), sections) as (learner, engine, served):
        with served.sampling_at(0):
            completions = complete(engine, requests := groups([2], 20, 8))
        assert not gaps(learner, requests, completions).any()
    assert_sampled_from({0: oracle.load(folder)}, requests, completions, 0.3)
    assert graphs["_compute"] < graphs["launch"]


@pytest.mark.triton
def test_cublas_is_trusted_only_where_it_has_the_kernels_bits(monkeypatch):
    from megatron_grpo.kernels.layers import triton_linear

    def library(rows, weight, bias, dtype):
        """It splits the sum below 128 rows, and at 256."""
        parts = 2 if len(rows) < 128 or len(rows) == 256 else 1
        pairs = zip(rows.chunk(parts, 1), weight.chunk(parts, 1), strict=True)
        return sum(triton_linear.unsplit_linear(x.contiguous(), w.contiguous(), None, torch.float32) for x, w in pairs)

    monkeypatch.setattr(triton_linear.library, "PADDED_ROW_COUNTS", (16, 64, 128, 256, 384))
    monkeypatch.setattr(triton_linear.library, "linear", library)
    monkeypatch.setattr(triton_linear, "_tiles", lambda *_: {"M": 128, "N": 16, "K": 32})
    verdict = triton_linear.try_library.__wrapped__((16, 512), False, torch.float32, torch.device(DEVICE))
    assert [rows for rows in (1, 16, 100, 128, 129, 256, 300, 384, 385, 10**5) if verdict.trusts(rows)] == [
        128,
        384,
        385,
        10**5,
    ]


@pytest.mark.skipif(not ON_GPU, reason="it is about cuBLAS")
@pytest.mark.parametrize("shape", [(2048, 1536), (1536, 8960), (4096, 12288), (151_936, 1024), (48, 4096)], ids=str)
def test_a_product_has_the_same_bits_at_any_number_of_rows(shape):
    linear = choose_kernels("triton", DEVICE, torch.bfloat16).linear
    rows, weight = (torch.randn(size, shape[1], dtype=torch.bfloat16, device=DEVICE) for size in (5000, shape[0]))
    whole = linear(rows, weight)
    counts = [*range(1, 70, 3), *range(70, 600, 17), *range(600, 5000, 211)]
    assert [count for count in counts if not torch.equal(linear(rows[:count], weight), whole[:count])] == []
