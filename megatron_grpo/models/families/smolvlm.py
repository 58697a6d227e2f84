"""SmolVLM2, which takes images as the first does."""

from megatron_grpo.models.families.idefics3 import describe

__all__ = ["describe"]
