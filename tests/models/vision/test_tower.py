"""The tower as it loads, which it may do on the engine's thread in the middle of an update."""

import pytest
import torch
import transformers

from megatron_grpo.images import Image
from megatron_grpo.models import open_model
from megatron_grpo.models.vision.tower import Tower
from tests.support.tiny_vision import png


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3"])
def test_in_bfloat16_it_is_transformers_own_and_leaves_the_default_dtype_alone(tiny_vision_model, family):
    folder, image, defaults = tiny_vision_model(family), Image.of(png((40, 24))), set()
    tower = Tower(open_model(str(folder), True, audit=False), {}, torch.bfloat16, torch.device("cpu"))
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda *_: defaults.add(torch.get_default_dtype())
    ):
        (features,) = tower.features([image])
    assert defaults == {torch.float32}
    real = transformers.AutoModel.from_pretrained(folder, dtype=torch.bfloat16)
    inputs = tower.processor.tower_inputs(image)
    output = real.get_image_features(**inputs | {"pixel_values": inputs["pixel_values"].bfloat16()}, return_dict=True)
    assert torch.equal(features[:, 0], torch.cat([each.flatten(0, -2) for each in output.pooler_output]))
