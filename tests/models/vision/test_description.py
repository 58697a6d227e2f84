"""The sizes that the memory plan takes for a tower, against transformers' own towers."""

import pytest
import torch
import transformers

from megatron_grpo.models.families import find_family
from megatron_grpo.models.vision.tower import empty_tower

GRID = {"image_grid_thw": torch.tensor([[1, 8, 8]])}
FAMILIES = {  # each one's changes to the default config, and the inputs of an image
    "idefics3": ({"scale_factor": 2, "vision_config": {"image_size": 128}}, (1, 1, 3, 128, 128), {}),
    "gemma3": (
        {"mm_tokens_per_image": 4, "vision_config": {"image_size": 128, "vision_use_head": False}},
        (1, 3, 128, 128),
        {},
    ),
    "gemma4": (
        {"vision_config": {"head_dim": 64}},
        (1, 36, 3 * 16 * 16),
        {"image_position_ids": torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]},
    ),
    "qwen2_5_vl": ({"vision_config": {"hidden_size": 1280}}, (64, 3 * 2 * 14 * 14), GRID),
    "qwen3_vl": ({}, (64, 3 * 2 * 16 * 16), GRID),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_parameters_and_activations(tmp_path, family):
    changes, shape, inputs = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **changes)
    config.save_pretrained(tmp_path)
    vision = find_family(family)(config).vision
    parameters = sum(each.numel() for each in empty_tower(tmp_path, vision, torch.float32).parameters())
    assert vision.size.parameters == pytest.approx(parameters, rel=0.02)

    tower, kept = config.vision_config, {}
    tower.hidden_size, tower.intermediate_size = 128, 384
    tower.num_attention_heads = tower.num_key_value_heads = tower.num_heads = 2
    config.save_pretrained(tmp_path)
    vision, module = find_family(family)(config).vision, empty_tower(tmp_path, vision, torch.float32)
    weights = {each.data_ptr() for each in module.to_empty(device="cpu").parameters()}
    module.initialize_weights()

    def keep(tensor):
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = 0 if storage.data_ptr() in weights else storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        features = module.get_image_features(torch.rand(shape), **inputs, return_dict=True).pooler_output
    assert 4 * vision.size.kept * len(features[0]) == pytest.approx(sum(kept.values()), rel=0.2)
