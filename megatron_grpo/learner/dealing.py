"""Plan an update from its headers, and bring each replica the rows that it trains on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch

from megatron_grpo.batching.bundles import Bundler
from megatron_grpo.batching.headers import GroupHeader, Rollouts, describe, merge_trees
from megatron_grpo.batching.packing import MicroBatch, RowId, TokenSplit, pack
from megatron_grpo.batching.planner import Plan, Planner
from megatron_grpo.batching.tree import Branch
from megatron_grpo.config import Config
from megatron_grpo.models import Architecture
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Group, Row


def distribute_groups(groups: Sequence[Group], config: Config, ranks: Ranks) -> Rollouts:
    """Share out groups that every rank has among the leaders, as if those had generated them in turn."""
    local_indices = range(ranks.place.data, len(groups), ranks.layout.data) if ranks.is_leader else ()
    return Rollouts([describe(group, config) for group in groups], {index: groups[index] for index in local_indices})


def planner_for(headers: Sequence[GroupHeader], config: Config, model: Architecture, layout: Layout) -> Planner:
    return Planner(
        Bundler(config.train.token_budget, max(header.longest_prompt for header in headers)),
        ranks=layout.data,
        attention_break_even=model.attention_break_even,
        multiple_of=layout.pipeline if config.parallel.virtual_pipeline > 1 else 1,  # the interleaved schedule's rule
    )


def fetch_rows(rollouts: Rollouts, plan: Plan, ranks: Ranks) -> dict[RowId, Row]:
    """Get the rows of this replica's micro-batches from the leaders that hold them. Collective."""
    shares = ranks.exchange_among_leaders(address_rows(rollouts, plan)) if ranks.is_leader else None
    return {name: row for share in ranks.from_own_leader(shares) for name, row in share.items()}


def address_rows(rollouts: Rollouts, plan: Plan) -> list[dict[RowId, Row]]:
    """For each replica, those of its rows that this leader holds, without their texts."""
    first_episodes = list(accumulate((len(header.episodes) for header in rollouts.headers), initial=0))
    held = {
        first_episodes[g] + index: episode for g, group in rollouts.held.items() for index, episode in enumerate(group)
    }
    return [
        {
            name: replace(held[name.episode].rows[name.row], prompt_text=None, text=None)
            for batch in batches
            for name in _names([branch for branch in batch if branch.episode in held])
        }
        for batches in plan
    ]


def pack_share(plan: Plan, rows: dict[RowId, Row], config: Config, ranks: Ranks) -> list[MicroBatch]:
    layout = ranks.layout
    split = TokenSplit(ranks.place.context, layout.context, layout.tensor if config.parallel.sequence else 1)
    return [
        pack({name: rows[name] for name in _names(batch)}, config.train.share_prompts, split)
        for batch in plan[ranks.place.data]
    ]


def deal_forward_only(
    rollouts: Rollouts, config: Config, model: Architecture, ranks: Ranks
) -> tuple[list[MicroBatch], dict[RowId, Row]]:
    """This rank's micro-batches and their rows, for a forward pass outside any update. Collective."""
    plan = planner_for(rollouts.headers, config, model, ranks.layout).plan(merge_trees(rollouts.headers))
    rows = fetch_rows(rollouts, plan, ranks)
    return pack_share(plan, rows, config, ranks), rows


def values_at_loss_tokens(
    batch: MicroBatch, rows: dict[RowId, Row], values_of: Callable[[Row], np.ndarray | None]
) -> torch.Tensor:
    """NaN for a row that has no such values."""
    parts = [
        np.full(row.loss_tokens, np.nan, np.float32) if (values := values_of(row)) is None else values[row.loss_mask]
        for row in (rows[name] for name in batch.paths)
    ]
    return torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *parts]))


def _names(branches: Sequence[Branch]) -> list[RowId]:
    return [RowId(branch.episode, row) for branch in branches for row in branch.rows]
