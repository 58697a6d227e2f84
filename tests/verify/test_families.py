"""`verify` passes each family, and catches a fault in each kind of layer."""

import re

import pytest

from tests.support import hub_folders
from tests.support.ranks import run_ranks
from tests.support.recorded import merged
from tests.support.sweep import swept_after
from tests.support.tiny import GEMMA4_EXPERTS, GEMMA4_SMALL, WIDE_HEADS
from tests.support.verifying import (
    FAULTS,
    SPLIT,
    case,
    verify_each,
)

BALANCED = {"parallel": {"expert": 2}, "algorithm": {"router_aux_coef": 0.1}, "optimizer": {"weight_decay": 0.1}}
SAMPLER, TRAINER = ({"algorithm": {"router_replay": mode}} for mode in ("sampler", "trainer"))
KL = {"algorithm": {"kl_coef": 0.1}}
KL = {"algorithm": {"kl_coef": 0.1}}  # the reference routes for itself


@pytest.mark.parametrize("dtype", swept_after(1, ["bfloat16", "float32"]))
def test_each_family_passes(tmp_path, tiny_model, dtype):
    kimi, _ = hub_folders.kimi_in_fp8(tiny_model("deepseek_v3"), tmp_path / "kimi")
    qwen = hub_folders.qwen3_5(tiny_model("qwen3_5_moe", **WIDE_HEADS), tmp_path / "qwen")
    families = [
        (kimi, merged(BALANCED, SAMPLER, KL)),
        (qwen, {"parallel": {"context": 2}} | TRAINER),
        (tiny_model("gemma3"), {"parallel": {"pipeline": 2}}),
        (gemma := tiny_model("gemma4_text", **GEMMA4_SMALL | GEMMA4_EXPERTS), merged(SPLIT, SAMPLER, KL)),
        (tiny_model("glm4_moe"), SPLIT),
        (tiny_model("gpt_oss"), BALANCED),
        *[(tiny_model("gemma4"), {"parallel": {"pipeline": 2}})] * (dtype == "float32"),
        *((tiny_model(family), SPLIT) for family in ("phi3", "smollm3", "qwen3_5_text") if dtype == "float32"),
    ]
    cases = [
        case(tmp_path, folder, sections | {"model": {"path": folder, "dtype": dtype}}) for folder, sections in families
    ]
    if dtype == "float32":
        cases += [
            case(tmp_path, folder, SPLIT, flags=["--full"]) for folder in (kimi, qwen, tiny_model("gemma3"), gemma)
        ]
    for (code, table), (path, *_) in zip(run_ranks(2, verify_each, cases)[0], cases, strict=True):
        print(path, table)
        assert code == 0
        assert len(re.findall(r"  ok\b", table)) >= 6


@pytest.mark.sweep
def test_a_gemma_4_that_has_only_its_audio_tower(tmp_path, tiny_model):
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    folder = hub_folders.rewritten(
        tiny_model("gemma4"),
        tmp_path / "model",
        lambda tensors: {name: tensor for name, tensor in tensors.items() if "vision" not in name},
        vision_config=None,
        audio_config=audio,
    )
    ((code, table),) = run_ranks(1, verify_each, [case(tmp_path, folder, {}, flags=["--full"])])[0]
    assert code == 0, table


def test_a_fault_in_each_kind_of_layer_is_caught(tmp_path, tiny_model):
    cases = [
        case(
            tmp_path,
            tiny_model(family),
            SAMPLER if "sampler's" in name else TRAINER if "trainer's" in name else {},
            name,
        )
        for name, (family, _, _) in FAULTS.items()
    ]
    for (_, name, _), outcome in zip(cases, (run_ranks(1, verify_each, [each])[0] for each in cases), strict=True):
        ((code, table),) = outcome
        print(name, table)
        assert code == 1, name
        assert re.search(FAULTS[name][2], table), name
