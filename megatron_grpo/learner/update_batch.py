"""Split a step's groups into one batch for each update, and prepare this rank's share of each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch

from megatron_grpo.algorithm.objectives import HeadInput, LossTokens, has_gradient_at_zero_advantage
from megatron_grpo.algorithm.reducer import Reducer
from megatron_grpo.batching.headers import Rollouts, merge_trees
from megatron_grpo.batching.packing import MicroBatch, sums_at_predictors
from megatron_grpo.batching.planner import Plan, Planner
from megatron_grpo.batching.routing import RoutingTape
from megatron_grpo.batching.tree import Tree
from megatron_grpo.config import Config
from megatron_grpo.learner.dealing import deal, planner_for
from megatron_grpo.models import Architecture
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import ROUTING


class TokenCredit(Protocol):
    """Credit for single tokens, which is assigned within their micro-batches."""

    @property
    def metrics(self) -> tuple[str, ...]:
        """The names of the values that `assign` gives the tokens, and whose means the step reports."""

    @property
    def changes_advantages(self) -> bool: ...

    def prepare(self, update_batch: "UpdateBatch") -> None:
        """Called before the step's first update. Collective, so it may run another model."""

    def assign(self, head: HeadInput, tokens: LossTokens) -> None:
        """Add to the tokens' advantages. Called once, on the last pipeline stage, before the policy has moved."""


class CreditedRollouts(NamedTuple):
    """What a step trains on. The learner reads no reward in it."""

    rollouts: Rollouts
    advantages: torch.Tensor  # of each episode, in group order
    token_credits: Sequence[TokenCredit] = ()


@dataclass(frozen=True)
class UpdateBatch:
    """What one optimizer update trains on."""

    batches: list[MicroBatch]  # this rank's; none if the update has no loss token
    tokens: list[LossTokens]  # for each of them
    backward_count: int  # so many of `batches` get a backward pass; the rest run forward only, for the diagnostics
    token_credits: Sequence[TokenCredit]
    loss_tokens: int  # over all ranks
    computed_tokens: int  # that go through the model, over all ranks
    flops: float  # of one update, over all ranks

    @property
    def reported(self) -> list[str]:
        return [name for credit in self.token_credits for name in credit.metrics]


def prepare_update_batches(
    step: CreditedRollouts,
    config: Config,
    model: Architecture,
    ranks: Ranks,
    frozen_tower: Tower | None = None,
    always_holds: bool = False,
) -> list[UpdateBatch]:
    """This rank's share of each of a step's updates. Collective."""
    parts, update_batches = step.rollouts.split(config.algorithm.updates_per_step), []
    for rollouts, advantages in zip(parts, step.advantages.split([len(each.episodes) for each in parts]), strict=True):
        update = CreditedRollouts(rollouts, advantages, step.token_credits)
        plan, backward_counts = plan_update(
            update, config, planner_for(rollouts.headers, config, model, ranks.layout, always_holds)
        )
        batches = deal(rollouts, plan, config, ranks, frozen_tower)
        update_batches.append(_prepare(update, batches, backward_counts[ranks.place.data], config, model, ranks))
    return update_batches


def plan_update(update: CreditedRollouts, config: Config, planner: Planner) -> tuple[Plan, list[int]]:
    """From the headers alone: the plan, and how many of each rank's micro-batches get a backward pass."""
    rollouts, advantages, token_credits = update
    tree, no_gradient = merge_trees(rollouts), set()
    if not (has_gradient_at_zero_advantage(config.algorithm) or any(each.changes_advantages for each in token_credits)):
        no_gradient = _forward_only_branches(tree, advantages.tolist(), _group_of_each_episode(rollouts))
    # If all advantages are 0, an empty micro-batch still runs backward, so that the optimizer takes its usual step.
    backward = planner.plan(tree.select(set(range(len(tree.branches))) - no_gradient), at_least=1 if no_gradient else 0)
    forward_only = planner.plan(tree.select(no_gradient))
    return [first + second for first, second in zip(backward, forward_only, strict=True)], list(map(len, backward))


def _prepare(
    update: CreditedRollouts,
    batches: list[MicroBatch],
    backward_count: int,
    config: Config,
    model: Architecture,
    ranks: Ranks,
) -> UpdateBatch:
    rollouts, advantages, token_credits = update
    algorithm, loss_tokens = config.algorithm, count_loss_tokens(rollouts)
    if algorithm.router_replay != "none":
        batches = _with_routing_tapes(batches, ranks)

    packed_tokens = torch.zeros_like(loss_tokens)
    work = torch.zeros(2, dtype=torch.float64)
    passes = 2 if config.lora.is_on else 3  # forward, input gradients and, unless they are frozen, weight gradients
    for index, batch in enumerate(batches):
        packed_tokens[batch.episodes] += torch.tensor(batch.lengths, dtype=torch.int64)
        flops = model.forward_flops(batch.computed, batch.squares, sum(batch.lengths))
        work += work.new_tensor([batch.computed, flops * (passes if index < backward_count else 1)])
    reducer = Reducer(algorithm.reduction, config.episode_tokens, algorithm.baseline_micro_batch)
    weights = reducer.weigh(packed_tokens, torch.tensor(_group_of_each_episode(rollouts)), ranks.sum_over_data)
    if not torch.equal(weights.loss_tokens, loss_tokens):
        raise AssertionError("the ranks' micro-batches do not hold each loss token exactly once")
    computed, flops = ranks.sum_over_data(work).tolist()
    tokens = [_loss_tokens_of(batch, advantages, weights.token_weight, ranks.device) for batch in batches]
    return UpdateBatch(batches, tokens, backward_count, token_credits, int(loss_tokens.sum()), int(computed), flops)


def _forward_only_branches(tree: Tree, advantages: Sequence[float], group_of: Sequence[int]) -> set[int]:
    """The branches that are better left out of the backward pass, as their advantage is 0."""
    zero_advantage: dict[int, list[int]] = defaultdict(list)
    others: dict[int, list[int]] = defaultdict(list)
    for index, branch in enumerate(tree.branches):
        (others if advantages[branch.episode] else zero_advantage)[group_of[branch.episode]].append(index)
    forward_only = set()
    for group, indices in zero_advantage.items():
        skipped_tokens = tree.select(indices + others[group]).tokens - tree.select(others[group]).tokens
        # Backward costs two forward passes, and splitting a group costs one more of what its two sides share.
        if 2 * skipped_tokens > tree.select(indices).tokens - skipped_tokens:
            forward_only.update(indices)
    return forward_only


def _with_routing_tapes(batches: Sequence[MicroBatch], ranks: Ranks) -> list[MicroBatch]:
    def taped(batch: MicroBatch, predictions: torch.Tensor) -> MicroBatch:
        given = ranks.share_seen_by_routers(batch.inputs[ROUTING]) if ROUTING in batch.inputs else None
        return replace(batch, tape=RoutingTape(ranks.share_seen_by_routers(predictions), given))

    return list(map(taped, batches, sums_at_predictors(batches, [torch.ones_like(b.local_indices) for b in batches])))


def _loss_tokens_of(
    batch: MicroBatch, advantages: torch.Tensor, weights: torch.Tensor, device: torch.device
) -> LossTokens:
    episode_of = torch.from_numpy(np.repeat(batch.episodes, batch.lengths).astype(np.int64))
    return LossTokens(
        lengths=batch.lengths,
        advantages=advantages[episode_of].to(device, torch.float32),
        weights=weights[episode_of].to(device, torch.float32),
        values={name: values.to(device) for name, values in batch.values.items()},
    )


def _group_of_each_episode(rollouts: Rollouts) -> list[int]:
    return [index for index, header in enumerate(rollouts.headers) for _ in header.episodes]


def count_loss_tokens(rollouts: Rollouts) -> torch.Tensor:
    return torch.tensor([episode.loss_tokens for episode in rollouts.episodes], dtype=torch.int64)
