"""`verify` passes each vision family, and catches a fault in each thing that images need."""

import json
import re
import shutil

import pytest
import transformers

from tests.support.ranks import run_ranks
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_SMALL, WIDE_HEADS
from tests.support.verifying import IMAGE_FAULTS, SPLIT, case, verify_each


@pytest.mark.parametrize(
    ("dtype", "flags"), swept_after(1, [("bfloat16", []), ("float32", []), ("float32", ["--full"])])
)
def test_each_family_passes(tmp_path, tiny_vision_model, dtype, flags):
    teacher = {"teacher": {"path": tiny_vision_model("qwen2_5_vl", seed=1)}}
    families = [
        (tiny_vision_model("idefics3"), "frozen", {"lora": {"rank": 4}, "algorithm": {"kl_coef": 0.1}}),
        (tiny_vision_model("gemma3"), "trained", {"parallel": {"context": 2}, "algorithm": {"kl_coef": 0.1}}),
        (tiny_vision_model("qwen3_vl"), "trained", {"parallel": {"pipeline": 2}}),
        (tiny_vision_model("qwen2_5_vl"), "frozen", SPLIT | teacher),
        (tiny_vision_model("qwen3_5_moe", **WIDE_HEADS), "trained", {"algorithm": {"router_replay": "sampler"}}),
        (tiny_vision_model("gemma4", **GEMMA4_SMALL), "trained", SPLIT),
    ]
    cases = [
        case(tmp_path, folder, sections | {"model": {"path": folder, "dtype": dtype, "vision": vision}}, flags=flags)
        for folder, vision, sections in families[: 3 if dtype == "bfloat16" else None]
    ]
    for (code, table), (_, vision, _) in zip(run_ranks(2, verify_each, cases)[0], families, strict=False):
        print(table)
        assert code == 0
        assert f"with images through a {vision} tower" in table
        if dtype == "bfloat16":
            assert re.search(r"log-prob gap.* (\d+) of \1 bit for bit", table)


@pytest.mark.sweep
@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its processor for Gemma 4 needs torchvision")
def test_gemma_4s_tower_passes_in_bfloat16_with_heads_of_the_real_width(tmp_path, tiny_vision_model):
    """It does not scale its scores, so wide random heads would magnify rounding."""
    folder = shutil.copytree(tiny_vision_model("gemma4"), tmp_path / "wide", ignore=shutil.ignore_patterns("model.*"))
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["head_dim"] = 72
    (folder / "config.json").write_text(json.dumps(config))
    sections = {"model": {"dtype": "bfloat16", "vision": "trained"}}
    ((code, table),) = run_ranks(1, verify_each, [case(tmp_path, str(folder), sections)])[0]
    assert code == 0, table


@pytest.mark.parametrize("fault", swept_after(1, list(IMAGE_FAULTS)))
def test_a_fault_is_caught(tmp_path, tiny_vision_model, fault):
    family, _, caught_by = IMAGE_FAULTS[fault]
    folder = tiny_vision_model(family)
    ((code, table),) = run_ranks(1, verify_each, [case(tmp_path, folder, {"model": {"vision": "trained"}}, fault)])[0]
    print(table)
    assert code == 1
    assert re.search(rf"{caught_by}.*MISMATCH", table)
