"""Whole runs with LoRA: what they write, and how they go on."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import megatron_grpo
from megatron_grpo.checkpoint.weights import SafeReader
from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError
from tests.support import FIXTURES, oracle
from tests.support.adapters import adapter_for, load, logit_gap
from tests.support.recorded import merged, read_jsonl
from tests.support.runs import Run, stored_tensors, train, write_config

WEIGHTS = "adapter_model.safetensors"
LORA = {"lora": {"rank": 4, "alpha": 8}, "algorithm": {"kl_coef": 0.1}, "optimizer": {"lr": 0.02}}


def test_a_run_writes_an_adapter_that_equals_its_model_and_resumes_at_other_layouts(live, tiny_model, tmp_path):
    model = tiny_model("glm4_moe")
    whole = train(live("whole", "glm4_moe", **LORA))
    assert whole.column("kl")[0] == 0 < whole.column("kl")[-1]
    assert max(whole.column("logprob_gap")) < 1e-5  # the engine has the merged weights
    assert logit_gap(oracle.load(model), oracle.load(whole.folder / "model")) > 0.1
    assert logit_gap(load(model, whole.folder / "adapter"), oracle.load(whole.folder / "model")) < 1e-4

    layouts = [{"tensor": 2, "sequence": True, "expert": 2}, {"pipeline": 2}, {}]
    for steps, parallel in enumerate(layouts, 1):
        resumed = train(live("resumed", "glm4_moe", **LORA, parallel=parallel, train={"steps": steps}))
    assert resumed.column("grad_norm") == pytest.approx(whole.column("grad_norm"), rel=1e-4)
    adapters = [load_file(run.folder / "adapter" / WEIGHTS) for run in (resumed, whole)]
    assert oracle.worst_error(*adapters)[0] < 1e-3
    assert not list(resumed.folder.glob("superseded/*/adapter"))

    checkpoint = whole.folder / "checkpoints" / "step-000003"
    assert all(".lora_" in name for name in SafeReader(checkpoint / "tensors").read_metadata().state_dict_metadata)
    assert not list(checkpoint.rglob("*.safetensors"))
    assert main(["export", str(whole.folder), str(tmp_path / "merged")]) == 0
    assert oracle.worst_error(stored_tensors(tmp_path / "merged"), whole.weights)[0] == 0
    assert main(["export", str(whole.folder), str(tmp_path / "adapter"), "--adapter"]) == 0
    for name in (WEIGHTS, "adapter_config.json"):
        assert (tmp_path / "adapter" / name).read_bytes() == (whole.folder / "adapter" / name).read_bytes()


def test_a_stage_with_no_adapter_saves_and_resumes_exactly(live, tiny_model):
    path = adapter_for(tiny_model("qwen3"), layers_to_transform=[3], target_modules=["q_proj", "down_proj"])
    parallel = {"pipeline": 2, "data": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}
    sections = {
        "lora": {"path": path},
        "algorithm": {"kl_coef": 0.1},
        "parallel": parallel,
        "model": {"dtype": "bfloat16"},
    }
    whole = train(live("whole", **sections))
    train(live("resumed", **sections, train={"steps": 1}))
    train(live("resumed", **sections)).assert_identical(whole)
    assert whole.column("kl")[0] == 0 < whole.column("kl")[-1]  # the reference is the adapter as it came


def test_what_must_stay_the_same_and_whose_files_are_whose(live, tiny_model, tmp_path, capsys):
    base = shutil.copytree(tiny_model("qwen3"), tmp_path / "base")
    config = live(model={"path": str(base)}, **LORA, train={"steps": 1})
    run = train(config)
    longer = merged(config, {"train": {"steps": 2}})
    for lora in ({"rank": 2}, {"alpha": 4}, {"targets": ["q_proj"]}, {"rank": None, "alpha": None}):
        with pytest.raises(InputError, match=r"the lora section .* changed since it began"):
            megatron_grpo.train(merged(longer, {"lora": lora}))
    with pytest.raises(InputError, match=r"lora\.path is where this run would write"):
        megatron_grpo.train(merged(longer, {"lora": {"path": str(run.folder / "adapter")}}))

    (card := run.folder / "adapter" / "README.md").write_text("mine")
    (edited := run.folder / "adapter" / "adapter_config.json").rename(tmp_path / "kept")
    edited.write_text("{}")
    with pytest.raises(InputError, match=r"adapter_config\.json is not as this run wrote it"):
        megatron_grpo.train(longer)
    edited.unlink()
    train(longer)
    assert card.read_text() == "mine"

    base.rename(moved := tmp_path / "moved")
    for flags, message in (
        ([], "give its base model with --model"),
        (["--model", tiny_model()], "does not hold the weights"),
    ):
        assert main(["export", str(run.folder), str(tmp_path / "out"), *flags]) == 2
        assert message in capsys.readouterr().err
    assert main(["export", str(run.folder), str(tmp_path / "out"), "--model", str(moved)]) == 0
    assert oracle.worst_error(stored_tensors(tmp_path / "out"), run.weights)[0] == 0


def test_check_and_eval_take_an_adapter(live, tiny_model, prompts, capsys):
    sections = {"data": {"eval": prompts}, "rewards": [{"function": "tests.support.custom:varied_unless_flat"}]}
    run = train(live(**LORA, **sections))
    path = write_config(live("next", lora={"path": str(run.folder / "adapter")}, **sections))
    assert main(["check", path]) == 0
    count = sum(map(torch.numel, load_file(run.folder / "adapter" / WEIGHTS).values()))
    assert f"LoRA: {count:,} trained parameters, of rank 4, on q_proj, k_proj" in capsys.readouterr().out
    assert main(["eval", path]) == 0
    before, after = (line["reward"] for line in read_jsonl(run.folder / "eval.jsonl"))
    assert json.loads(capsys.readouterr().out)["reward"] == after != before
    assert main(["eval", path, f"model.path={run.folder / 'model'}"]) == 2
    assert "merged in already" in capsys.readouterr().err


def test_a_stored_checkpoint_of_an_adapter_still_resumes(tmp_path, monkeypatch):
    """Saved at TP=2 after step 1, on format 1's model. `expected` is from the unbroken run."""
    fixtures = FIXTURES
    monkeypatch.chdir(shutil.copytree(fixtures / "format-2-lora", tmp_path / "copy"))
    shutil.copytree(fixtures / "format-1" / "model", "model")
    for name in ("prompts.jsonl", "reward.py"):
        shutil.copy(fixtures / "format-1" / name, name)
    megatron_grpo.train("config.yaml")
    assert Run({"output_dir": "run"}).column("step") == [2]
    actual, expected = (load_file(Path(folder, WEIGHTS)) for folder in ("run/adapter", "expected"))
    torch.testing.assert_close(actual, expected)
