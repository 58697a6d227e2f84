"""The planner's invariants, and that packed attention computes what separate sequences would."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.batching.bundles import Bundler
from megatron_grpo.batching.headers import Rollouts, describe, merge_trees
from megatron_grpo.batching.packing import TokenSplit, pack
from megatron_grpo.batching.planner import Planner
from megatron_grpo.batching.tree import RowId
from megatron_grpo.config import parse_config
from megatron_grpo.kernels.attention.forest import attend
from megatron_grpo.kernels.attention.paths import Paths, Span
from megatron_grpo.records import Episode, Score
from tests.support.head import Watch
from tests.support.plans import (
    LARGE_CASES,
    LARGE_PLANNER,
    episodes,
    groups_of,
    imbalance,
    long_tailed,
    row,
    rows_of,
)
from tests.support.recorded import replay_config

CONFIGS = {
    (share, objective): parse_config(
        replay_config("unused", train={"share_prompts": share}, algorithm={"objective": objective})
    )
    for share in (True, False)
    for objective in ("clip", "gspo")
}


forests = st.lists(st.lists(episodes, min_size=1, max_size=4).map(tuple), min_size=1, max_size=5)


def planned(groups, budget, ranks=1, multiple=1, share=True, objective="clip"):
    """Each rank's micro-batches, packed."""
    headers, rows = [describe(group, CONFIGS[share, objective]) for group in groups], rows_of(groups)
    planner = Planner(Bundler(budget, max(header.longest_prompt for header in headers)), ranks, 1000.0, multiple)
    names = [
        [[RowId(branch.episode, number) for branch in batch for number in branch.rows] for batch in batches]
        for batches in planner.plan(merge_trees(Rollouts(headers, {})))
    ]
    return [[pack({name: rows[name] for name in batch}, share, TokenSplit()) for batch in own] for own in names]


def sizes(plan):
    return [[batch.computed for batch in batches] for batches in plan]


@given(forests, st.integers(1, 60), st.integers(1, 5), st.integers(1, 3), st.sampled_from(list(CONFIGS)))
def test_planner_invariants(groups, budget, ranks, multiple, settings):
    plan, rows = planned(groups, budget, ranks, multiple, *settings), rows_of(groups)
    assert len(plan) == ranks
    (count,) = {len(batches) for batches in plan}
    assert count % multiple == 0
    batches = [batch for batches in plan for batch in batches]
    assert Counter(name for batch in batches for name in batch.paths) == Counter(list(rows))
    share, whole_episodes = settings[0], settings[1] == "gspo"
    if whole_episodes:
        assert set(Counter(episode for batch in batches for episode in batch.episodes).values()) == {1}
    limit = max(budget, 1.5 * share * max(len(row.prompt_ids) for row in rows.values()))
    for batch in (batch for batch in batches if batch.computed > limit):
        units = {}
        for name in batch.paths:
            units.setdefault(name.episode if whole_episodes else name, {})[name] = rows[name]
        assert batch.computed == max(pack(unit, share, TokenSplit()).computed for unit in units.values())


@given(forests)
def test_a_micro_batch_holds_each_distinct_prefix_once(groups):
    fed = [tuple(row.fed_ids()) for row in rows_of(groups).values()]
    assert sizes(planned(groups, 10**6)) == [[len({ids[: n + 1] for ids in fed for n in range(len(ids))})]]


def test_a_prompt_is_computed_once_when_its_group_fits():
    assert sizes(planned(groups_of([(100, [11] * 8)] * 4), 4096, ranks=2)) == [[360], [360]]


def test_one_group_is_spread_over_idle_ranks():
    assert sizes(planned(groups_of([(50, [101] * 8)]), 4096, ranks=4)) == [[250]] * 4


def test_a_prompt_as_long_as_the_budget_is_still_shared():
    assert sizes(planned(groups_of([(1000, [101] * 10)]), 1000)) == [[1500, 1500]]


def test_a_tree_is_cut_between_groups_rather_than_within_them():
    system = list(range(5000, 5020))
    groups = [
        tuple(Episode((row(system + [g] * 60, [e] * 11),), Score(0.0)) for e in range(100, 104)) for g in range(4)
    ]
    assert sizes(planned(groups, 250)) == [[220, 220]]


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(("group_size", "spread"), LARGE_CASES)
def test_256_ranks_are_balanced_within_5_percent(group_size, spread, share):
    tree = long_tailed(0, group_size, spread, share)
    assert imbalance(LARGE_PLANNER, tree, LARGE_PLANNER.plan(tree)) <= 1.05


def test_masked_work_is_left_out():
    masks = ([0, 0, 0], [1, 0, 1, 0, 0], [1])
    group = tuple(Episode((row(range(4), range(len(mask)), mask),), Score(0.0)) for mask in masks)
    ((batch,),) = planned([group, group[:1]], 100)
    assert (batch.episodes, batch.lengths, batch.computed) == ([1, 2], [2, 1], 6)


@given(groups=forests, context=st.integers(1, 4), multiple=st.integers(1, 3))
def test_packed_attention_equals_separate_rows(groups, context, multiple):
    rows = rows_of(groups[:3])
    torch.manual_seed(0)
    table = torch.randn(2, 8, 4, dtype=torch.float64, requires_grad=True)

    def project(tokens, positions):
        return (table[tokens] + positions[:, None, None] / 50).split([4, 2, 2], 1)

    expected = []
    for each in rows.values():
        ids = torch.from_numpy(np.concatenate([each.prompt_ids, each.completion_ids])).long()
        query, key, value = (x.transpose(0, 1) for x in project(ids, torch.arange(len(ids))))
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        expected += output.transpose(0, 1)[len(each.prompt_ids) - 1 : -1]

    batches = [pack(rows, True, TokenSplit(rank, context, multiple)) for rank in range(context)]
    (width,) = {len(batch.tokens) for batch in batches}
    assert width % multiple == 0
    assert width < batches[0].computed / context + 1 + multiple
    projected = [project(batch.tokens, batch.positions) for batch in batches]
    actual = {}
    for batch, (query, key, value) in zip(batches, projected, strict=True):
        if context > 1:
            key, value = (torch.cat([each[i] for each in projected])[batch.key_order] for i in (1, 2))
        output = attend(query, torch.cat([key, value], 1), Paths(batch.spans, query.device), 0.5)
        actual |= zip(batch.local_indices.tolist(), output[batch.predictors], strict=True)
    assert sorted(int(i) for batch in batches for i in batch.local_indices) == list(range(len(expected)))
    ours, theirs = torch.stack([actual[index] for index in range(len(expected))]), torch.stack(expected)
    assert torch.allclose(ours, theirs)
    assert torch.allclose(*(torch.autograd.grad(x.sin().sum(), table)[0] for x in (ours, theirs)))


def test_context_ranks_get_equal_attention_work():
    rows = rows_of(groups_of([(300, [900, 41, 2000]), (77, [500, 3])]))
    keys_seen = [int((pack(rows, True, TokenSplit(rank, 4)).positions + 1).sum()) for rank in range(4)]
    assert max(keys_seen) < 1.01 * min(keys_seen)


def test_attention_memory_is_linear_in_tokens():
    query, entries = (torch.randn(3000, 2, 8, requires_grad=True) for _ in range(2))
    prompt, completion = range(1000), range(1000, 3000)
    paths = Paths([Span(prompt, prompt), Span(completion, completion, (prompt,))], query.device)
    with Watch() as watch:
        attend(query, entries, paths, 1.0).sum().backward()
    assert watch.largest == query.numel()
