"""Plan an update from its headers, and bring each replica the rows that it trains on."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_grpo.batching.bundles import Bundler
from megatron_grpo.batching.headers import GroupHeader, Rollouts, describe
from megatron_grpo.batching.packing import MicroBatch, TokenSplit, pack_all
from megatron_grpo.batching.planner import Plan, Planner
from megatron_grpo.batching.tree import RowId, row_ids
from megatron_grpo.config import Config
from megatron_grpo.models import Architecture
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Group, Row


def distribute_groups(groups: Sequence[Group], config: Config, ranks: Ranks) -> Rollouts:
    """Share out groups that every rank has among the leaders, as if those had generated them in turn."""
    local_indices = range(ranks.place.data, len(groups), ranks.layout.data) if ranks.is_leader else ()
    return Rollouts([describe(group, config) for group in groups], {index: groups[index] for index in local_indices})


def planner_for(
    headers: Sequence[GroupHeader], config: Config, model: Architecture, layout: Layout, always_holds: bool = False
) -> Planner:
    return Planner(
        Bundler(config.train.token_budget, max(header.longest_prompt for header in headers)),
        ranks=layout.data,
        attention_break_even=model.attention_break_even,
        multiple_of=layout.pipeline if config.parallel.virtual_pipeline > 1 else 1,  # the interleaved schedule's rule
        stages=layout.pipeline,
        in_lockstep=layout.expert > 1 and layout.data > 1,
        always_holds=always_holds,
    )


def deal(
    rollouts: Rollouts, plan: Plan, config: Config, ranks: Ranks, frozen_tower: Tower | None = None
) -> list[MicroBatch]:
    """This rank's micro-batches, whose rows come from the leaders that hold them. Collective."""
    shares = _exchange(address_rows(rollouts, plan), ranks, frozen_tower) if ranks.is_leader else None
    rows = {name: row for share in ranks.from_own_leader(shares) for name, row in share.items()}
    split = TokenSplit(
        ranks.place.context, ranks.layout.context, ranks.layout.tensor if config.parallel.sequence else 1
    )
    return pack_all(plan[ranks.place.data], rows, config.train.share_prompts, split)


def _exchange(outgoing: list[dict[RowId, Row]], ranks: Ranks, frozen_tower: Tower | None) -> list[dict[RowId, Row]]:
    """Images take their features along, as the sampler here has computed those already."""
    if not frozen_tower:
        return ranks.exchange_among_leaders(outgoing)
    images = [list(dict.fromkeys(each.image for row in rows.values() for each in row.images)) for rows in outgoing]
    features = [dict(zip(each, frozen_tower.features(each), strict=True)) for each in images]
    arrived = ranks.exchange_among_leaders(list(zip(outgoing, features, strict=True)))
    frozen_tower.remember({image: each for _, known in arrived for image, each in known.items()})
    return [rows for rows, _ in arrived]


def address_rows(rollouts: Rollouts, plan: Plan) -> list[dict[RowId, Row]]:
    """For each replica, those of its rows that this leader holds, without their texts."""
    firsts = rollouts.first_episodes
    held = {firsts[g] + index: episode for g, group in rollouts.held.items() for index, episode in enumerate(group)}
    return [
        {
            name: replace(held[name.episode].rows[name.row], prompt_text=None, text=None)
            for batch in batches
            if not batch.is_held
            for name in row_ids(branch for branch in batch.branches if branch.episode in held)
        }
        for batches in plan
    ]
