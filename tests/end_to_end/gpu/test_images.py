"""Images on the device's own kernels."""

import pytest

from megatron_grpo.cli.main import main
from tests.support.gpu import DEVICE
from tests.support.verifying import case


@pytest.mark.skipif(DEVICE == "cpu", reason="there, tests/verify/test_images.py runs it")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "vision"), [("gemma3", "frozen"), ("idefics3", "frozen"), ("qwen3_vl", "trained")])
def test_verify_passes(tiny_vision_model, tmp_path, family, vision, dtype):
    path, *_ = case(tmp_path, tiny_vision_model(family, head_dim=32), {"model": {"dtype": dtype, "vision": vision}})
    assert main(["verify", path]) == 0


@pytest.mark.triton
@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_tritons_kernels_take_images_in_the_trainer_and_the_engine(tiny_vision_model, tmp_path, family):
    sections = {"model": {"dtype": "float32"}, "train": {"kernels": "triton"}}
    assert main(["verify", case(tmp_path, tiny_vision_model(family), sections)[0]]) == 0
