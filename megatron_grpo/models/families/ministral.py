"""What transformers calls a Mistral whose config has `layer_types`, such as Ministral-8B."""

from megatron_grpo.models.families.mistral import describe

__all__ = ["describe"]
