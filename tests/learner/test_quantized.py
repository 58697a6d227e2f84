"""Updates on a quantized base, against PEFT's own in float64 on the dequantized one."""

import functools
from pathlib import Path

import pytest
import torch

from megatron_grpo.models import open_model
from megatron_grpo.models.lora.peft_tensors import open_peft, peft_tensors
from megatron_grpo.models.packing import held_bytes
from tests.support import oracle
from tests.support.adapters import EXPERTS, adapter_for, by_file_name, load
from tests.support.layouts import BUCKET_BYTES, LIMIT, collect, credited_records, named, on_layout
from tests.support.quantized import nf4_twin, stored_cases
from tests.support.recorded import cut, dialogues, forgetful, merged, replay_config
from tests.support.runs import stored_tensors
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_EXPERTS

RECORDS = forgetful(cut(dialogues(groups=2)))
ALGORITHM = {"kl_coef": 0.5}


@functools.cache
def expected(twin, adapter):
    ((loss, gradients),) = oracle.train_step(load(twin, adapter), load(twin, adapter), RECORDS, ALGORITHM)
    return loss, by_file_name(gradients)


def _run_each(build, configs):
    return [_run(build(config)) for config in configs]


def _run(learner):
    policy = learner.policy
    (update_batch,) = learner.prepare(credited_records(learner, RECORDS))
    loss = learner.backward(update_batch).sums["loss"]
    for layer in policy.layers:
        assert dict(layer.packed_weights())
        held = sum(parameter.nbytes for _, parameter in layer.table_parameters())
        assert held == held_bytes(policy.model, layer.index, policy.ranks.layout, 4)
    base = collect(policy.weights([0], BUCKET_BYTES, form="base"))
    return loss, collect(policy.gradients([0], BUCKET_BYTES)), base


def assert_match_peft(cases, parallel, train):
    """A case is a folder, its `model.quantize` and its twin."""
    adapters = [
        adapter_for(twin, **({"target_parameters": EXPERTS} if "gpt_oss" in twin else {})) for _, _, twin in cases
    ]
    sections = {"parallel": parallel, "train": train, "algorithm": ALGORITHM}
    configs = [
        merged(replay_config(folder, lora={"path": adapter}, **sections), {"model": {"quantize": setting}})
        for (folder, setting, _), adapter in zip(cases, adapters, strict=True)
    ]
    results = on_layout(configs[0], _run_each, configs)[0]
    for (folder, _, twin), path, (loss, gradients, base) in zip(cases, adapters, results, strict=True):
        values = stored_tensors(twin)
        assert all(torch.equal(tensor, values[name]) for name, tensor in base.items()), folder
        wanted_loss, wanted = expected(twin, path)
        adapter = open_peft(Path(path), open_model(twin).architecture)
        error, name = oracle.worst_error(dict(peft_tensors(adapter, gradients.__getitem__)), wanted)
        assert error < 3 * LIMIT, (folder, name)
        assert loss == pytest.approx(wanted_loss, abs=LIMIT)


def in_nf4(*models):
    return [(model, "nf4", nf4_twin(model)) for model in models]


@pytest.mark.parametrize(
    ("parallel", "train"),
    swept_after(
        2,
        [
            ({}, {"recompute": "full"}),
            ({"tensor": 2, "sequence": True, "expert": 2}, {"tile_tokens": 16}),
            ({"tensor": 2}, {"recompute": "offload"}),
            ({"tensor": 4, "sequence": True, "expert_tensor": 2, "expert": 2}, {"recompute": "selective"}),
            ({"pipeline": 2, "data": 2, "expert": 2}, {"micro_batch_tokens": 30}),
            ({"pipeline": 2, "virtual_pipeline": 2}, {"micro_batch_tokens": 30}),
            ({"context": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}, {"micro_batch_tokens": 30}),
        ],
    ),
    ids=named,
)
def test_each_format_gives_the_update_of_the_dequantized_model(tiny_model, parallel, train):
    cases = [(folder, "stored", twin) for folder, twin in stored_cases(tiny_model)]
    cases += in_nf4(tiny_model("qwen3_moe"), tiny_model("gpt_oss"))
    if parallel.get("expert"):
        cases = [case for case in cases if "qwen2" not in case[0]]
    elif parallel.get("tensor") and not parallel.get("sequence"):  # experts need SP
        cases = [case for case in cases if "qwen2" in case[0]] + in_nf4(tiny_model("granite"))
    assert_match_peft(cases, parallel, train)


@pytest.mark.sweep
@pytest.mark.parametrize("parallel", [{}, {"tensor": 2, "sequence": True}], ids=named)
def test_each_kind_of_layer_trains_in_nf4(tiny_model, parallel):
    models = [tiny_model(family) for family in ("phi3", "granite", "deepseek_v3", "qwen3_5_moe_text", "glm4_moe")]
    models += [tiny_model("gemma4_text", **GEMMA4_EXPERTS), tiny_model("llama", intermediate_size=50)]
    assert_match_peft(in_nf4(*models), parallel, {})
