"""The FLOPs of a model's forward pass."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from megatron_grpo.models import open_model


@pytest.mark.parametrize("family", ["qwen3", "granitemoehybrid", "deepseek_v3", "smollm3"])
def test_flops_match_torchs_count_for_transformers(tiny_model, family):
    folder, tokens = tiny_model(family), 100
    model = open_model(folder).architecture
    with FlopCounterMode(display=False) as counter:
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")(
            torch.arange(tokens)[None]
        )
    counts = {str(operation): count for operation, count in counter.get_flop_counts()["Global"].items()}
    expected = counts["aten.mm"] + counts["aten.bmm"] / 2  # eager attention also computes the half that it masks
    assert model.forward_flops(tokens, tokens**2, tokens) == pytest.approx(expected, rel=1e-3)


def test_a_window_bounds_the_flops_of_attention(tiny_model):
    model = open_model(tiny_model("mistral")).architecture
    assert model.forward_flops(2000, 2000**2, 2000) == pytest.approx(2 * model.forward_flops(1000, 1000**2, 1000))
