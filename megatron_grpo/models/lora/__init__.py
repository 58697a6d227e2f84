"""Low-rank adapters, as one more table of weights for each layer."""

from megatron_grpo.models.lora.adapter import Adapter, LayerAdapter, Pair, Size

__all__ = ["Adapter", "LayerAdapter", "Pair", "Size"]
