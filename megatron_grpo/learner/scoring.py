"""The policy's log-probs of a few completions, apart from any update."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from megatron_grpo.algorithm.objectives import HeadInput
from megatron_grpo.backend.network import Network
from megatron_grpo.batching.packing import RowSplit, as_trees, pack
from megatron_grpo.batching.planner import Planner
from megatron_grpo.config import Config
from megatron_grpo.records import Group


@torch.no_grad()
def score_tokens(network: Network, config: Config, groups: Sequence[Group]) -> list[torch.Tensor]:
    """Of each sample's loss tokens, at temperature 1. Collective: every DP replica computes them all."""
    ranks, parallel = network.ranks, config.parallel
    layout, samples = ranks.layout, [sample for group in groups for sample in group.samples]
    planner = Planner(
        budget=config.train.micro_batch_tokens,
        share_prompts=config.train.share_prompts,
        ranks=1,
        attention_break_even=network.model.attention_break_even,
        multiple_of=layout.pipeline if parallel.virtual_pipeline > 1 else 1,
    )
    split = RowSplit(ranks.place.context, layout.context, layout.tensor if parallel.sequence else 1)
    batches = [pack(trees, groups, samples, split) for trees in planner.plan(as_trees(groups))[0]]
    lengths = [sample.loss_tokens for sample in samples]
    logprobs = torch.zeros(sum(lengths))

    def keep(index: int, head: HeadInput) -> torch.Tensor:
        values = replace(head, softmax=replace(head.softmax, temperature=1.0)).logprobs()
        if ranks.rank == layout.world_size - 1:  # the last stage's other ranks have the same values
            for sequence, part in zip(batches[index].sequences, values.split(batches[index].lengths), strict=True):
                logprobs.split(lengths)[sequence].copy_(part)
        return values.new_zeros(())

    network.run(batches, keep)
    return list(ranks.sum(logprobs).split(lengths))
