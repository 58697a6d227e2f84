"""Whole runs on a quantized base: what they write, how they go on, and what PEFT makes of their adapters."""

import json

import peft
import pytest
import torch
import transformers

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError
from tests.support import oracle
from tests.support.adapters import logit_gap, opened
from tests.support.hub_folders import rewritten
from tests.support.quantized import bitsandbytes, load_in_4bit, nf4_twin, saved_in_4bit, stored_cases
from tests.support.recorded import merged, read_jsonl
from tests.support.runs import stored_tensors, train, write_config
from tests.support.sweep import swept_after

LORA = {"lora": {"rank": 4, "alpha": 8}, "algorithm": {"kl_coef": 0.1}, "optimizer": {"lr": 0.02}}
MERGED = {"merged_model": True}


def on(folder, setting, **sections):
    return merged(LORA, {"model": {"path": folder, "quantize": setting}, "checkpoint": MERGED}, sections)


def assert_peft_gives_the_runs_logits(base, run):
    trained = oracle.load(run.folder / "model")
    assert logit_gap(base, trained) > 0.1
    assert logit_gap(peft.PeftModel.from_pretrained(base, run.folder / "adapter").train(), trained) < 1e-4


def test_a_run_in_nf4_is_the_run_on_the_dequantized_model(live, tiny_model, tmp_path, prompts):
    model = tiny_model("qwen3")
    config = live("nf4", **on(model, "nf4", data={"eval": prompts}, eval={"temperature": 1.0}))
    run, plain = (
        train(config),
        train(live("plain", **on(nf4_twin(model), "none", data={"eval": prompts}, eval={"temperature": 1.0}))),
    )
    run.assert_identical(plain)
    assert run.column("kl")[0] == 0 < run.column("kl")[-1]
    assert "quantization_config" not in json.loads((run.folder / "model" / "config.json").read_text())
    assert_peft_gives_the_runs_logits(load_in_4bit(model, bnb_4bit_quant_type="nf4"), run)

    assert main(["export", str(run.folder), str(tmp_path / "merged")]) == 0
    assert oracle.worst_error(stored_tensors(tmp_path / "merged"), run.weights)[0] == 0

    unquantized = merged(config, {"model": {"quantize": "none"}})
    assert main(["eval", write_config(unquantized), "--checkpoint", "latest"]) == 0
    (alone,), during = read_jsonl(run.folder / "eval/1/eval.jsonl"), read_jsonl(run.folder / "eval.jsonl")[-1]
    assert alone["reward"] == during["reward"]

    with pytest.raises(InputError, match=r"model\.quantize \(it was nf4\) changed since it began"):
        megatron_grpo.train(merged(unquantized, {"train": {"steps": 4}}))
    with pytest.raises(InputError, match=r"model\.quantize \(it was none\) changed since it began"):
        megatron_grpo.train(live("plain", **on(nf4_twin(model), "nf4", train={"steps": 4})))
    assert "trained with model.quantize=nf4" in opened(model, path=str(run.folder / "adapter")).adapter.warnings[0]


@pytest.mark.parametrize("case", swept_after(1, range(3)))
def test_a_stored_base_resumes_at_other_layouts(live, tiny_model, case):
    folder, twin = stored_cases(tiny_model)[case]
    sgd = {"name": "sgd", "lr": 0.5}  # Adam would magnify the rounding that differs between layouts
    whole = train(live("whole", **on(twin, "none", optimizer=sgd)))
    layouts = [{"tensor": 2, "sequence": True}, {"pipeline": 2}]
    for steps, parallel in zip((2, 3), layouts, strict=True):
        resumed = train(
            live("resumed", **on(folder, "stored", optimizer=sgd, parallel=parallel, train={"steps": steps}))
        )
    assert max(resumed.column("logprob_gap")) < 1e-4
    assert resumed.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-4)
    # A draft head in FP8 is exported in bfloat16.
    ours, theirs = (
        {name: each for name, each in run.weights.items() if "eh_proj" not in name} for run in (resumed, whole)
    )
    assert oracle.worst_error(ours, theirs)[0] < 1e-4


@pytest.mark.sweep
@pytest.mark.parametrize("setting", ["none", "stored", "nf4"])
def test_an_adapter_loads_in_peft_on_the_folder_that_bitsandbytes_saved(live, tiny_model, setting):
    folder, _ = saved_in_4bit(tiny_model("qwen2"), nested=True)
    assert_peft_gives_the_runs_logits(load_in_4bit(folder), train(live(**on(folder, setting))))


@pytest.mark.sweep
def test_an_adapter_loads_in_peft_on_the_mxfp4_folder(live, tiny_model):
    folder, _ = stored_cases(tiny_model)[0]
    settings = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings).float()
    assert_peft_gives_the_runs_logits(base, train(live(**on(folder, "stored"))))


@pytest.mark.sweep
def test_an_adapter_loads_in_peft_on_the_fp8_folder(live, tiny_model, tmp_path):
    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            scales = (1 + torch.rand([size // 16 for size in tensors[name].shape])) / 100
            values = tensors[name] / scales.kron(torch.ones(16, 16))
            tensors |= {name: values.to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        return tensors

    stated = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    folder = rewritten(tiny_model("qwen3"), tmp_path / "fp8", quantize, quantization_config=stated)
    settings = transformers.FineGrainedFP8Config(weight_block_size=(16, 16), dequantize=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=settings)
    assert_peft_gives_the_runs_logits(base, train(live(**on(folder, "stored"))))


@pytest.mark.parametrize("family", swept_after(1, ["qwen3_moe", "gpt_oss"]))
def test_with_experts_peft_needs_them_rounded_as_the_docs_show(live, tiny_model, family):
    run = train(live(**on(model := tiny_model(family), "nf4", rollout={"lag": 1})))
    base = load_in_4bit(model, bnb_4bit_quant_type="nf4")
    for name, stack in base.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            stack.data = bitsandbytes.dequantize_4bit(*bitsandbytes.quantize_4bit(stack.data, quant_type="nf4"))
    assert_peft_gives_the_runs_logits(base, run)
