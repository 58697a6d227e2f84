"""`verify` passes on a quantized base, and catches a fault in one."""

import re
import sys
from dataclasses import replace
from unittest import mock

import pytest

from megatron_grpo.cli.main import main
from megatron_grpo.engines.embedded.weights import EngineWeights
from megatron_grpo.kernels.layers import accumulation
from megatron_grpo.kernels.layers.packed import Packed
from tests.support.quantized import stored_cases
from tests.support.ranks import Job, run_ranks
from tests.support.recorded import merged
from tests.support.sweep import swept_after
from tests.support.verifying import SPLIT, case, verify_each

LORA = {"lora": {"rank": 4}, "algorithm": {"kl_coef": 0.1}}
NF4, STORED = ({"model": {"quantize": setting}} for setting in ("nf4", "stored"))
NARROW = {"model": {"dtype": "bfloat16"}}


def with_scales_rolled(packed, group, real=Packed.in_groups_of):
    split = real(packed, group)
    return replace(split, scales=split.scales.roll(1, 1))


def read_with_a_wrong_code(weights, source, real=EngineWeights.read_base):
    real(weights, source)
    for packed in weights.packed.values():
        packed.codes[..., 0] ^= 8


def backward_by_half(ctx, grad, real=accumulation._PackedLinear.backward):
    return real(ctx, grad / 2)


FAULTS = {
    "quantized base": (Packed, "in_groups_of", with_scales_rolled),
    "engine log-probs": (EngineWeights, "read_base", read_with_a_wrong_code),
    "gradients": (accumulation._PackedLinear, "backward", staticmethod(backward_by_half)),
}


def _verify_with_fault(check, path):
    with mock.patch.object(*FAULTS[check]):
        sys.exit(main(["verify", path]))


def assert_pass(size, cases):
    tables = []
    for code, table in run_ranks(size, verify_each, cases)[0]:
        print(table)
        assert code == 0
        assert re.search(r"quantized base +0\.0e\+00 +0\.0e\+00  ok", table)
        assert re.search(r"engine log-probs .* ok", table)
        tables.append(table)
    return tables


def test_the_sampler_has_the_trainers_bits(tmp_path, tiny_model):
    (table,) = assert_pass(1, [case(tmp_path, tiny_model("qwen2"), merged(LORA, NF4, NARROW))])
    assert re.search(r"log-prob gap +0\.0e\+00 +0\.0e\+00  ok +(\d+) of \1 bit for bit", table)


@pytest.mark.parametrize(
    ("index", "flags"), swept_after(1, [(index, flags) for flags in ([], ["--full"]) for index in range(3)])
)
def test_it_passes_on_each_stored_format(tmp_path, tiny_model, index, flags):
    folder, _ = stored_cases(tiny_model)[index]
    (table,) = assert_pass(2, [case(tmp_path, folder, merged(LORA, STORED, SPLIT), flags=flags)])
    assert re.search(r"quantized base .* ok +(\w+);", table)[1] == ("mxfp4", "fp8", "nf4")[index]


@pytest.mark.sweep
def test_it_passes_in_nf4_beside_other_models_and_images(tmp_path, tiny_model, tiny_vision_model):
    model, fp8 = tiny_model("qwen3_moe"), stored_cases(tiny_model)[1][0]
    others = {"teacher": {"path": model}, "reference": {"path": tiny_model()}, "parallel": {"expert": 2}}
    cases = [
        case(tmp_path, model, merged(LORA, NF4, others)),
        case(tmp_path, model, merged(LORA, NF4, others), flags=["--full"]),
        case(tmp_path, tiny_vision_model(), merged(LORA, NF4, {"parallel": {"pipeline": 2}})),
        case(tmp_path, fp8, merged(LORA, NF4, NARROW, SPLIT)),
    ]
    assert_pass(2, cases)


@pytest.mark.parametrize("check", swept_after(1, FAULTS))
def test_a_fault_is_caught(tmp_path, tiny_model, check):
    path, *_ = case(tmp_path, tiny_model(), merged(LORA, NF4, {"parallel": {"pipeline": 2}}))
    outcome = Job(2, _verify_with_fault, check, path).wait()
    assert outcome.codes[0] == 1
    assert re.search(f"{check} .*MISMATCH", outcome.output), outcome.output
