"""What leaves a run in bfloat16 keeps the small changes that training made."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from megatron_grpo.cli.main import main
from megatron_grpo.sync.folder import read_buckets
from megatron_grpo.sync.rounding import round_stochastically
from megatron_grpo.verify.shrinking import random_adapter
from tests.support import oracle
from tests.support.adapters import opened
from tests.support.recorded import read_jsonl
from tests.support.runs import stored_tensors, train, write_config
from tests.support.tiny import tiny_tokenizer


def kept_share(before, after, exact):
    """Of the exact change, along its own direction."""
    change, wanted = (torch.cat([(each[n].double() - before[n]).flatten() for n in before]) for each in (after, exact))
    return (change @ wanted / (wanted @ wanted)).item()


def test_rounding_goes_to_a_neighbour_and_is_right_on_average():
    for value in (1 + 2**-12, -3 - 2**-9, 2 - 2**-10, 1e-20):
        rounded = round_stochastically(torch.full((512, 1024), value), "seed").double()
        low, high = rounded.unique().tolist()
        assert low < value < high <= low + abs(value) * 2**-7
        assert rounded.mean().item() == pytest.approx(value, abs=(high - low) / 400)
        for dim in (0, 1):  # no row or column is favoured
            assert rounded.mean(dim).std() < 1.2 * rounded.std() / rounded.shape[dim] ** 0.5
    values = torch.linspace(1, 2, 1000)
    assert torch.equal(round_stochastically(values, "seed")[300:], round_stochastically(values[300:], "seed", 300))
    exact = torch.tensor([0.0, -1.5, torch.inf, torch.nan, 3e38]).bfloat16().repeat(100)
    torch.testing.assert_close(round_stochastically(exact.float(), "seed"), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_merged_weights_keep_an_adapter_that_is_below_their_precision(tiny_model, family):
    source = opened(tiny_model(family, hidden_size=256), rank=16)
    strong = random_adapter(source.adapter, source.architecture)
    source = replace(source, adapter=replace(strong, stored=lambda name: strong.stored(name) / 16))

    def weights(dtype, form, bucket_bytes=1 << 30):
        buckets = read_buckets(source, dtype, torch.device("cpu"), bucket_bytes, form)
        return {name: tensor for bucket in buckets for name, tensor in bucket.tensors().items()}

    base, merged = weights(torch.bfloat16, "base"), weights(torch.bfloat16, "merged")
    wide_base, wide = weights(torch.float32, "base"), weights(torch.float32, "merged")
    exact = {name: base[name].float() + (wide[name] - wide_base[name]) for name in base}
    assert kept_share(base, {name: tensor.bfloat16() for name, tensor in exact.items()}, exact) < 0.6
    assert kept_share(base, merged, exact) == pytest.approx(1, abs=0.04)
    assert oracle.worst_error(weights(torch.bfloat16, "merged", 1), merged)[0] == 0


def test_a_runs_model_its_export_and_its_evaluations_follow_the_adapter(live, tiny_model, prompts, tmp_path, capsys):
    sections = {"model": {"dtype": "bfloat16"}, "lora": {"rank": 16}, "optimizer": {"lr": 2e-4, "eps": 1e-8}}
    sections |= {"data": {"eval": prompts}, "eval": {"temperature": 1.0, "samples": 4}}
    run = train(live(**sections, parallel={"pipeline": 2}))
    factors, exact = load_file(run.folder / "adapter" / "adapter_model.safetensors"), {}
    base = {name: each.bfloat16() for name, each in stored_tensors(tiny_model("qwen3")).items() if "proj" in name}
    for name, weight in base.items():
        a, b = (factors[f"base_model.model.{name.removesuffix('weight')}lora_{x}.weight"].double() for x in "AB")
        exact[name] = weight + b @ a
    assert kept_share(base, {name: tensor.bfloat16() for name, tensor in exact.items()}, exact) < 0.7
    assert kept_share(base, run.weights, exact) == pytest.approx(1, abs=0.05)
    assert main(["export", str(run.folder), str(tmp_path / "export")]) == 0
    assert oracle.worst_error(stored_tensors(tmp_path / "export"), run.weights)[0] == 0

    def completions(folder):
        return [(line["completion_ids"], line["logprobs"]) for line in read_jsonl(max(folder.glob("evaluations/*/*")))]

    assert main(["eval", write_config(live(**sections)), "--checkpoint", "latest"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 3
    assert completions(run.folder / "eval" / "1") == completions(run.folder)


def test_a_float32_run_exported_in_bfloat16_keeps_its_small_change(live, tiny_model, tmp_path):
    start = oracle.load(tiny_model("qwen3")).bfloat16()
    start.save_pretrained(tmp_path / "start")
    tiny_tokenizer().save_pretrained(tmp_path / "start")
    run = train(live(model={"path": str(tmp_path / "start")}, optimizer={"lr": 1e-4, "eps": 1e-8}, train={"steps": 1}))
    assert main(["export", str(run.folder), str(tmp_path / "export"), "--dtype", "bfloat16"]) == 0
    share = kept_share(stored_tensors(tmp_path / "start"), stored_tensors(tmp_path / "export"), run.weights)
    assert share == pytest.approx(1, abs=0.05)
