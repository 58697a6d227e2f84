"""Prompts: reading them, checking their lengths, and the order they are drawn in."""

from megatron_grpo.data.lengths import check_lengths
from megatron_grpo.data.loading import Data, load_data
from megatron_grpo.data.sampler import PromptSampler, sample_seed

__all__ = ["Data", "PromptSampler", "check_lengths", "load_data", "sample_seed"]
