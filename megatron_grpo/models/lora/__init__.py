"""Low-rank adapters, as one more table of weights for each layer."""

from megatron_grpo.models.lora.adapter import Adapter, LayerAdapter, LoraPair, LoraSize

__all__ = ["Adapter", "LayerAdapter", "LoraPair", "LoraSize"]
