"""What a run with images leaves: transformers and PEFT load it, and compute what the sampler did."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image, PlacedImage
from megatron_grpo.kernels.bitsandbytes import import_bitsandbytes
from megatron_grpo.models import open_model
from tests.support.image_rows import PICTURES, TOWER, load_with_tower, transformers_inputs
from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.runs import stored_tensors, train
from tests.support.sweep import swept_after

REWARD = "def mean_id(completion_ids): return [sum(ids) / len(ids) / 256 for ids in completion_ids]"


@pytest.fixture
def configure(tmp_path):
    for number, data in enumerate(PICTURES[:4]):
        (tmp_path / f"{number}.png").write_bytes(data)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "What?", "image": f"{number}.png"} for number in range(4)])
    (tmp_path / "reward.py").write_text(REWARD)
    base = {
        "data": {"train": rows, "eval": rows},
        "rewards": [{"function": f"{tmp_path}/reward.py:mean_id"}],
        "rollout": {"prompts_per_step": 4, "group_size": 3, "max_new_tokens": 4},
        "train": {"steps": 2},
        "optimizer": {"lr": 3e-3, "eps": 1e-4},
    }
    return lambda name, folder, *more: merged(
        base, {"output_dir": str(tmp_path / name), "model": {"path": folder}}, *more
    )


@torch.no_grad()
def worst_gap(model, folder, file):
    """Between the log-probs that an evaluation recorded and the model's."""
    gaps = []
    for line in read_jsonl(file):
        ((path, place),), ids = zip(line["images"], line["image_places"], strict=True), line["completion_ids"]
        ids = ids[: [*ids, model.config.image_token_id].index(model.config.image_token_id)]
        placed = PlacedImage(Image.of((file.parent / path).read_bytes()), tuple(range(*run) for run in place["runs"]))
        logits = model(**transformers_inputs(folder, line["prompt_ids"] + ids, [placed])).logits[0]
        logprobs = logits[len(line["prompt_ids"]) - 1 : -1].log_softmax(1)[range(len(ids)), ids]
        gaps.append((logprobs - torch.tensor(line["logprobs"][: len(ids)])).abs())
    return torch.cat(gaps).max().item()


def last_evaluation(run):
    return max(run.folder.glob("evaluations/*/*.jsonl"))


@pytest.mark.parametrize(
    ("family", "sections"),
    swept_after(
        1,
        [
            ("gemma3", {"parallel": {"data": 2}, "rollout": {"lag": 1}}),
            ("qwen2_5_vl", {"parallel": {"tensor": 2}}),
            ("idefics3", {"rollout": {"lag": 2, "streaming": True}}),
            ("qwen3_5_moe", {"parallel": {"pipeline": 2}, "optimizer": {"offload": True}}),
        ],
    ),
)
def test_a_trained_tower_is_resumed_exported_and_evaluated(tiny_vision_model, configure, tmp_path, family, sections):
    folder = tiny_vision_model(family)
    config = configure("run", folder, sections, {"model": {"vision": "trained"}})
    train(merged(config, {"train": {"time_budget": 1e-3}}))
    run = train(config)
    if "streaming" not in sections.get("rollout", {}):
        run.assert_identical(train(merged(config, {"output_dir": str(tmp_path / "whole")})))
    before, model = load_with_tower(folder).state_dict(), load_with_tower(run.folder / "model")
    moved = [not torch.equal(each, before[name]) for name, each in model.state_dict().items() if TOWER.match(name)]
    assert sum(moved) >= len(moved) - 1  # a bias on the keys may have no gradient
    assert worst_gap(model, folder, last_evaluation(run)) < 1e-4
    assert main(["export", str(run.folder), str(tmp_path / "exported")]) == 0
    torch.testing.assert_close(stored_tensors(tmp_path / "exported"), run.weights, rtol=0, atol=0)
    assert run.weights.keys() == stored_tensors(folder).keys()
    # The checkpoint says that the tower is trained, whatever the config of `eval` does.
    megatron_grpo.evaluate(configure("run", folder), checkpoint="latest")
    assert worst_gap(model, folder, max(run.folder.glob("eval/**/*.jsonl"))) < 1e-4


@pytest.mark.parametrize("family", swept_after(1, ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3"]))
def test_peft_loads_the_adapter_and_a_run_starts_from_it(tiny_vision_model, configure, family):
    folder = tiny_vision_model(family)
    run = train(configure("run", folder, {"lora": {"rank": 4}, "optimizer": {"lr": 0.03}}))
    assert worst_gap(load_with_tower(folder), folder, last_evaluation(run)) > 0.01
    import_bitsandbytes()  # before PEFT does, so that nothing asks the hub
    adapted = peft.PeftModel.from_pretrained(load_with_tower(folder), run.folder / "adapter")
    assert not [name for name, _ in adapted.base_model.model.named_parameters() if TOWER.match(name) and "lora" in name]
    assert worst_gap(adapted, folder, last_evaluation(run)) < 1e-4
    again = train(configure("again", folder, {"lora": {"path": str(run.folder / "adapter")}, "train": {"steps": 1}}))
    assert worst_gap(adapted, folder, min(again.folder.glob("evaluations/*/*.jsonl"))) < 1e-4


def test_what_cannot_train_a_tower_is_refused(tiny_vision_model, tiny_model, configure):
    trained = {"model": {"vision": "trained"}}
    with pytest.raises(InputError, match="with LoRA only the adapter is"):
        megatron_grpo.train(configure("lora", tiny_vision_model("idefics3"), trained, {"lora": {"rank": 4}}))
    with pytest.raises(InputError, match=r"model\.vision is trained, but the model in .* has no vision tower"):
        megatron_grpo.train(configure("text", tiny_model(), trained))


def test_qwen2_5_vl_loads_from_the_hubs_flat_config(tiny_vision_model, tmp_path):
    folder = Path(shutil.copytree(tiny_vision_model("qwen2_5_vl"), tmp_path / "flat"))
    fields = json.loads((folder / "config.json").read_text())
    text = fields.pop("text_config")
    rope = text.pop("rope_parameters")
    old = {"rope_theta": rope["rope_theta"], "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    (folder / "config.json").write_text(json.dumps(text | fields | old))
    assert open_model(str(folder)).architecture == open_model(tiny_vision_model("qwen2_5_vl")).architecture
