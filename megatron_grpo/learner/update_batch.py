"""Split a step's groups into one batch for each update, and prepare this rank's share of each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from megatron_grpo.algorithm.advantages import compute_advantages, whiten
from megatron_grpo.algorithm.objectives import LossTokens, has_gradient_at_zero_advantage
from megatron_grpo.algorithm.reducer import Reducer
from megatron_grpo.batching.headers import Rollouts, merge_trees
from megatron_grpo.batching.packing import MicroBatch, RowId
from megatron_grpo.batching.planner import Plan
from megatron_grpo.batching.routing import RoutingTape
from megatron_grpo.batching.tree import Tree
from megatron_grpo.config import Config
from megatron_grpo.learner.dealing import fetch_rows, pack_share, planner_for, values_at_loss_tokens
from megatron_grpo.models import Architecture
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Row


@dataclass(frozen=True)
class UpdateBatch:
    """What one optimizer update trains on."""

    batches: list[MicroBatch]  # this rank's; none if the update has no loss token
    tokens: list[LossTokens]  # for each of them
    backward_count: int  # so many of `batches` get a backward pass; the rest run forward only, for the diagnostics
    advantages: torch.Tensor  # of every episode in the update
    loss_tokens: int  # over all ranks
    computed_tokens: int  # that go through the model, over all ranks
    flops: float  # of one update, over all ranks


def prepare_update_batches(rollouts: Rollouts, config: Config, model: Architecture, ranks: Ranks) -> list[UpdateBatch]:
    """The split comes before any sharding, so an update holds the same groups at every layout. Collective."""
    algorithm, groups = config.algorithm, len(rollouts.headers)
    rewards = [[episode.score.reward for episode in header.episodes] for header in rollouts.headers]
    advantages = compute_advantages(rewards, algorithm)
    if algorithm.whiten_advantages == "step":
        advantages = whiten(advantages, _count_loss_tokens(rollouts))
    size, remainder = divmod(groups, algorithm.updates_per_step)
    assert not remainder
    by_update = [rollouts.select(range(start, start + size)) for start in range(0, groups, size)]
    advantages_by_update = advantages.split([len(update.episodes) for update in by_update])
    return [
        _prepare(update, values, config, model, ranks)
        for update, values in zip(by_update, advantages_by_update, strict=True)
    ]


def plan_update(
    rollouts: Rollouts, advantages: Sequence[float], config: Config, model: Architecture, layout: Layout
) -> tuple[Plan, int]:
    """From the headers alone: the plan, and how many of each rank's micro-batches get a backward pass."""
    planner, tree = planner_for(rollouts.headers, config, model, layout), merge_trees(rollouts.headers)
    no_gradient = (
        set()
        if has_gradient_at_zero_advantage(config)
        else _forward_only_branches(tree, advantages, _group_of_each_episode(rollouts))
    )
    # If all advantages are 0, an empty micro-batch still runs backward, so that the optimizer takes its usual step.
    backward = planner.plan(tree.select(set(range(len(tree.branches))) - no_gradient), at_least=1 if no_gradient else 0)
    forward_only = planner.plan(tree.select(no_gradient))
    return [first + second for first, second in zip(backward, forward_only, strict=True)], len(backward[0])


def _prepare(
    rollouts: Rollouts, advantages: torch.Tensor, config: Config, model: Architecture, ranks: Ranks
) -> UpdateBatch:
    algorithm, loss_tokens = config.algorithm, _count_loss_tokens(rollouts)
    if algorithm.whiten_advantages == "update":
        advantages = whiten(advantages, loss_tokens)
    plan, backward_count = plan_update(rollouts, advantages.tolist(), config, model, ranks.layout)
    rows = fetch_rows(rollouts, plan, ranks)
    batches = pack_share(plan, rows, config, ranks)
    if algorithm.router_replay != "none":
        batches = [replace(batch, tape=_routing_tape(batch, ranks)) for batch in batches]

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
    tokens = [_loss_tokens_of(batch, rows, advantages, weights.token_weight, config, ranks.device) for batch in batches]
    return UpdateBatch(batches, tokens, backward_count, advantages, int(loss_tokens.sum()), int(computed), flops)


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


def _routing_tape(batch: MicroBatch, ranks: Ranks) -> RoutingTape:
    predictions = ranks.share_seen_by_routers(batch.sum_at_predictors(torch.ones_like(batch.local_indices)))
    return RoutingTape(predictions, None if batch.routing is None else ranks.share_seen_by_routers(batch.routing))


def _loss_tokens_of(
    batch: MicroBatch,
    rows: dict[RowId, Row],
    advantages: torch.Tensor,
    weights: torch.Tensor,
    config: Config,
    device: torch.device,
) -> LossTokens:
    episode_of = torch.from_numpy(np.repeat(batch.episodes, batch.lengths).astype(np.int64))
    return LossTokens(
        lengths=batch.lengths,
        advantages=advantages[episode_of].to(device, torch.float32),
        weights=weights[episode_of].to(device, torch.float32),
        sampler=values_at_loss_tokens(batch, rows, lambda row: row.logprobs).to(device),
        teacher=values_at_loss_tokens(batch, rows, lambda row: row.teacher_logprobs).to(device)
        if config.teacher.urls
        else None,
    )


def _group_of_each_episode(rollouts: Rollouts) -> list[int]:
    return [index for index, header in enumerate(rollouts.headers) for _ in header.episodes]


def _count_loss_tokens(rollouts: Rollouts) -> torch.Tensor:
    return torch.tensor([episode.loss_tokens for episode in rollouts.episodes], dtype=torch.int64)
