"""The cache leaves room for the passes that fill it."""

from types import SimpleNamespace

import torch

from benchmarks.large_models import write_config_json
from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.engines.embedded import memory_budget
from megatron_grpo.models import open_model


def test_a_full_cache_leaves_room_for_a_prefill(tmp_path, monkeypatch):
    """On a small card, that is more than the share which is spared in any case."""
    model, free = open_model(write_config_json("Qwen/Qwen3-32B", tmp_path), weights=False).architecture, 9 * 2**30
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=31 * 2**30))
    monkeypatch.setattr(memory_budget, "usable_bytes", lambda device: 26 * 2**30)
    monkeypatch.setattr(memory_budget, "free_bytes", lambda device: free)
    slot = model.cache_width * 2
    limits = memory_budget.MemoryBudget(model, RolloutConfig(), torch.device("cuda"), 9024).measure(slot)
    mlp = 8192 * 5 * 25600 * 2  # gate and up, their sum with an adapter's, and one of the adapter's products
    assert mlp < free - limits.slots * slot < 1.5 * mlp
