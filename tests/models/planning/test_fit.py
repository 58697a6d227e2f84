"""Which layouts a model fits."""

import pytest

from megatron_grpo.config.sections.training import ParallelConfig
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.models.planning.fit import check_fit, layers_per_stage
from megatron_grpo.parallel.layout import Layout
from tests.support.tiny import GEMMA4_SMALL


@pytest.mark.parametrize(
    ("family", "parallel", "message"),
    [
        ("llama", {"tensor": 3}, "4 heads, 2 KV heads .* sizes that work: 1, 2, 4"),
        ("llama", {"pipeline": 5}, "sizes that work: 1 to 4"),
        ("llama", {"pipeline": 3, "virtual_pipeline": 2}, "more stages than the model's 4 layers"),
        ("llama", {"expert": 2}, "no experts; sizes that work: 1$"),
        ("llama", {"tensor": 2, "expert_tensor": 1}, "expert_tensor is set, but the model has no experts"),
        ("qwen3_moe", {"expert": 3}, "sizes that work: 1, 2, 4"),
        ("qwen3_5_text", {"tensor": 2, "context": 4}, "4 delta-net key heads; sizes that work: 1, 2$"),
        ("glm4_moe", {"tensor": 3}, "a shared expert of width 24; sizes that work: 1, 2, 4$"),
        ("qwen3_moe", {"tensor": 2}, "needs parallel.sequence=true"),
    ],
)
def test_an_impossible_layout_names_the_sizes_that_work(tiny_model, family, parallel, message):
    with pytest.raises(InputError, match=message):
        check_fit(open_model(tiny_model(family), weights=False).architecture, ParallelConfig(**parallel))


def test_a_layer_takes_only_the_residual_stream_from_an_earlier_stage(tiny_model):
    def check(stages, **changes):
        folder = tiny_model("gemma4_text", **GEMMA4_SMALL | changes)
        check_fit(open_model(folder, weights=False).architecture, ParallelConfig(pipeline=stages))

    with pytest.raises(InputError, match="layer 3, on stage 1, takes its per-layer embedding from an earlier stage"):
        check(2, num_kv_shared_layers=0)
    with pytest.raises(InputError, match="layer 3, on stage 1, takes its keys and values from an earlier stage"):
        check(2, hidden_size_per_layer_input=0)
    check(2, hidden_size_per_layer_input=0, num_kv_shared_layers=1, layer_types=("full_attention",) * 6)


def test_spare_layers_avoid_the_ends():
    assert [layers_per_stage(layers, 4) for layers in (8, 9, 11)] == [[2, 2, 2, 2], [2, 3, 2, 2], [3, 3, 3, 2]]


def test_experts_have_a_tensor_size_of_their_own(tiny_model):
    model = open_model(tiny_model("qwen3_moe", moe_intermediate_size=6)).architecture
    with pytest.raises(InputError, match=r"values of parallel\.expert_tensor that work: 1, 2$"):
        check_fit(model, ParallelConfig(tensor=4, sequence=True))
    check_fit(model, parallel := ParallelConfig(tensor=4, sequence=True, expert_tensor=2, expert=4))
    assert Layout.resolve(parallel).world_size == 8
    with pytest.raises(ValueError, match=r"expert_tensor \(4\) must divide tensor \(2\)"):
        ParallelConfig(tensor=2, expert_tensor=4)
