"""The planner's invariants, and that packed attention computes what separate sequences would."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.batching.bundles import Bundler
from megatron_grpo.batching.headers import Rollouts, describe, merge_trees
from megatron_grpo.batching.order import duration, prefixes_of, turns_of
from megatron_grpo.batching.packing import TokenSplit, pack, pack_all
from megatron_grpo.batching.planner import PlannedBatch, Planner
from megatron_grpo.config import parse_config
from megatron_grpo.kernels.attention.forest import attend
from megatron_grpo.kernels.attention.paths import Paths, Span
from megatron_grpo.models.planning.memory import _Lengths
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


def planned(groups, budget, ranks=1, share=True, objective="clip", **options):
    """Each rank's micro-batches, packed."""
    headers, rows = [describe(group, CONFIGS[share, objective]) for group in groups], rows_of(groups)
    planner = Planner(Bundler(budget, max(header.longest_prompt for header in headers)), ranks, 1000.0, **options)
    return [
        pack_all(batches, rows, share, TokenSplit()) for batches in planner.plan(merge_trees(Rollouts(headers, {})))
    ]


def sizes(plan):
    return [[batch.computed for batch in batches] for batches in plan]


schedules = st.fixed_dictionaries(
    {
        "multiple_of": st.integers(1, 3),
        "stages": st.integers(1, 3),
        "in_lockstep": st.booleans(),
        "always_holds": st.booleans(),
    }
)


@given(forests, st.integers(1, 60), st.integers(1, 5), st.sampled_from(list(CONFIGS)), schedules)
def test_planner_invariants(groups, budget, ranks, settings, schedule):
    plan, rows = planned(groups, budget, ranks, *settings, **schedule), rows_of(groups)
    assert len(plan) == ranks
    turns = [turns_of(batches) for batches in plan]
    assert all(each and len(each) % schedule["multiple_of"] == 0 for each in turns)
    assert not schedule["in_lockstep"] or turns == turns[:1] * ranks
    batches = [batch for batches in plan for batch in batches]
    assert Counter(name for batch in batches for name in batch.paths) == Counter(list(rows))
    share, whole_episodes = settings[0], settings[1] == "gspo"
    if whole_episodes:
        assert set(Counter(episode for batch in batches for episode in batch.episodes).values()) == {1}
    limit = max(budget, 1.5 * share * max(len(row.prompt_ids) for row in rows.values()))
    for batch in (batch for batch in batches if batch.paths and batch.start + batch.computed > limit):
        units = {}
        for name in batch.paths:
            units.setdefault(name.episode if whole_episodes else name, {})[name] = rows[name]
        largest = max(pack(unit, share, TokenSplit()).computed for unit in units.values())
        assert batch.start + batch.computed <= largest


@given(forests)
def test_a_micro_batch_holds_each_distinct_prefix_once(groups):
    fed = [tuple(row.fed_ids()) for row in rows_of(groups).values()]
    assert sizes(planned(groups, 10**6)) == [[len({ids[: n + 1] for ids in fed for n in range(len(ids))})]]


def test_a_prompt_is_computed_once_when_its_group_fits():
    assert sizes(planned(groups_of([(100, [11] * 8)] * 4), 4096, ranks=2)) == [[360], [360]]


def test_one_group_is_spread_over_idle_ranks():
    assert sizes(planned(groups_of([(50, [101] * 8)]), 4096, ranks=4)) == [[250]] * 4


def test_a_prompt_as_long_as_the_budget_is_computed_once():
    assert sizes(planned(groups_of([(1000, [101] * 10)]), 1000)) == [[1000, 500, 500]]


def test_a_short_prompt_is_repeated_rather_than_held():
    assert sizes(planned(groups_of([(20, [101] * 10)]), 600)) == [[520, 520]]


def test_each_rank_holds_the_prompt_of_a_group_that_ranks_share():
    assert sizes(planned(groups_of([(1000, [251] * 8)]), 1000, ranks=2)) == [[1000, 500, 500]] * 2


def test_groups_stay_whole_on_their_ranks():
    assert sizes(planned(groups_of([(1000, [251] * 4)] * 2), 1000, ranks=2)) == [[1000, 500, 500]] * 2


def test_a_prompt_is_repeated_where_holding_it_would_stall_a_pipeline():
    groups = groups_of([(200, [801] * 2)] * 8)
    assert sizes(planned(groups, 1000)) == [[200, 800, 800] * 8]
    assert sizes(planned(groups, 1000, stages=4)) == [[1000] * 16]
    assert sizes(planned(groups, 1000, stages=4, always_holds=True)) == [[200, 800, 800] * 8]


@pytest.mark.parametrize("budget", [300, 1500, 3000])
def test_a_chat_that_drops_its_thinking_is_computed_once(budget):
    context, rows = list(range(100)), []
    for turn in range(1, 41):
        rows.append(row(context, [-turn] * 60))
        context = context + [1000 + turn] * 30
    groups = [(Episode(tuple(rows), Score(0.0)),)]
    (batches,) = planned(groups, budget)
    assert sum(batch.computed for batch in batches) == pack(rows_of(groups), True, TokenSplit()).computed
    assert sum(batch.is_held for batch in batches) == 1
    # Its micro-batches outgrow the longest row, which the memory plan must know from the config alone.
    longest = len(rows[-1].prompt_ids) + 60
    task = {"output_dir": "unused", "model": {"path": "unused"}, "data": {"train": "generated:addition"}}
    agent = {"function": "agent.py:run", "max_context_tokens": longest}
    lengths = _Lengths.of(parse_config(task | {"agent": agent, "train": {"micro_batch_tokens": budget}}), 100)
    assert 1.2 * longest < max(batch.start + batch.computed for batch in batches) <= lengths.micro_batch


def test_many_short_groups_do_not_run_under_one_long_prompt():
    system = list(range(5000, 5200))
    shapes = [(800, 101, 10), *[(1, 101, 2)] * 8]
    groups = [
        tuple(Episode((row(system + [g] * prompt, [e] * length),), Score(0.0)) for e in range(100, 100 + size))
        for g, (prompt, length, size) in enumerate(shapes)
    ]
    assert sizes(planned(groups, 1040)) == [[200, 800, 500, 500, 804, 804]]


def test_prefixes_nest_to_a_limit():
    rows = [row([0], [0] * turn + [1] * 4000) for turn in range(1, 1200)]
    (batches,) = planned([(Episode(tuple(rows), Score(0.0)),)], 1)
    assert max(batch.depth for batch in batches) == 32


def test_a_pipeline_of_equal_micro_batches_takes_its_known_time():
    assert duration([PlannedBatch([])] * 10, np.full(10, 2.0), stages=4) == (10 + 3) * 6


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


@given(
    groups=forests,
    context=st.integers(1, 4),
    multiple=st.integers(1, 3),
    budget=st.sampled_from([1, 8, 15, 1000]),
    objective=st.sampled_from(["clip", "gspo"]),
)
def test_packed_attention_equals_separate_rows(groups, context, multiple, budget, objective):
    rows, headers = rows_of(groups[:3]), [describe(group, CONFIGS[True, objective]) for group in groups[:3]]
    torch.manual_seed(0)
    table = torch.randn(2, 8, 4, dtype=torch.float64, requires_grad=True)

    def project(tokens, positions):
        return (table[tokens] + positions[:, None, None] / 50).split([4, 4], 1)

    expected = {}
    for name, each in rows.items():
        ids = torch.from_numpy(np.concatenate([each.prompt_ids, each.completion_ids])).long()
        query, entries = project(ids, torch.arange(len(ids)))
        heads = (x.transpose(0, 1) for x in (query, *entries.chunk(2, 1)))
        output = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        expected[name] = output.transpose(0, 1)[len(each.prompt_ids) - 1 : -1]

    (plan,) = Planner(Bundler(budget, 12), 1, 1000.0).plan(merge_trees(Rollouts(headers, {})))
    by_rank = [pack_all(plan, rows, True, TokenSplit(rank, context, multiple)) for rank in range(context)]
    kept, ours, theirs = {}, [], []

    def joined(rank, index, prefixes, name, own):
        kept[rank, index, name] = own[: by_rank[rank][index].kept_rows]
        return torch.cat([*(kept[rank, each, name] for each in prefixes), own])

    for index, (prefixes, *batches) in enumerate(zip(prefixes_of(plan), *by_rank, strict=True)):
        (width,) = {len(batch.tokens) for batch in batches}
        assert width % multiple == 0
        assert width < batches[0].computed / context + 1 + multiple
        queries, entries = zip(*(project(batch.tokens, batch.positions) for batch in batches), strict=True)
        gathered = torch.cat([joined(rank, index, prefixes, "entries", own) for rank, own in enumerate(entries)])
        wanted = torch.cat([table[:0, :4], *(expected[name] for name in batches[0].paths)])
        assert sorted(int(i) for batch in batches for i in batch.local_indices) == list(range(len(wanted)))
        for rank, (batch, query) in enumerate(zip(batches, queries, strict=True)):
            keys = gathered[batch.key_order] if context > 1 else gathered
            output = attend(query, keys, Paths(batch.spans, query.device), 0.5)
            ours.append(joined(rank, index, prefixes, "output", output)[batch.predictors])
            theirs.append(wanted[batch.local_indices])
    assert torch.allclose(torch.cat(ours), torch.cat(theirs))
    assert torch.allclose(*(torch.autograd.grad(torch.cat(x).sin().sum(), table)[0] for x in (ours, theirs)))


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
