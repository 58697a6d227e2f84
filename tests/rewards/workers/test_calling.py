"""Factories, classes, TRL's extra arguments, verl's results and `sources`, in real workers."""

import asyncio
import json
import re
from dataclasses import replace

import pytest

from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.errors import InputError
from megatron_grpo.records import EpisodeHeader, Prompt
from megatron_grpo.rewards.workers.calling import Reward
from megatron_grpo.rewards.workers.calls import GroupInput, RunContext
from megatron_grpo.rewards.workers.factories import make_function
from megatron_grpo.rollout.summary import summarize_episodes
from tests.support.rewards.scoring import HABITS, group, score_groups, start, totals

CHAT = [{"role": "user", "content": "p"}]


def habit(function, **settings):
    return RewardConfig(function=f"{HABITS}:{function}", **settings)


def summary(groups, sources=None, **options):
    pairs = zip(groups, sources or [None] * len(groups), strict=True)
    headers = [EpisodeHeader(score, 3, 3, "stop", 0, None, source) for scores, source in pairs for score in scores]
    return summarize_episodes(headers, **options)


def test_factories_and_classes_are_made_once_from_their_kwargs():
    rewards = [
        habit("get_length_reward", kwargs={"per_character": -1, "offset": 10}, as_messages=True),
        habit("get_language_reward"),
        habit("get_language_reward", kwargs={"language": "c"}),
        habit("make_from_options", kwargs={"value": 3}, factory=True),
        habit("Prefix", kwargs={"prefix": "py"}),
        habit("times_made"),
        habit("difficulty"),
    ]
    row = group(texts=["python", "c"], language="go", level=4, answer="")
    with start(*rewards) as scorer:
        scorer.require_columns([[row.prompt]])
        scores = score_groups(scorer, [row, row])[1]
    assert [list(score.parts.values()) for score in scores] == [[4, 1, 0, 3, 1, 1, 4], [9, 0, 1, 3, 0, 1, 4]]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (habit("get_length_reward"), "get_length_reward needs 'per_character' under kwargs"),
        (habit("get_length_reward", kwargs={"per_character": 1}), r"ValueError: .* not be positive \(habits.py:\d+\)"),
        (habit("get_length_reward", kwargs={"ofset": 1}), r"takes no argument 'ofset'; did you mean offset\?"),
        (habit("forgets_to_return"), "made None, which cannot be called"),
        (habit("Prefix"), "Prefix needs 'prefix' under kwargs"),
        (habit("NotCallable"), "which cannot be called as a reward function"),
        (RewardConfig(function="org/model"), r"write \{function: reward_model, kwargs: \{path: org/model\}\}"),
    ],
)
def test_a_bad_factory_is_refused_before_any_group(config, message):
    try:
        problem = make_function(config, RunContext()).requirements[0].problem  # raised once the data is known
    except InputError as error:
        problem = str(error)
    assert re.search(message, problem)


@pytest.mark.parametrize("name", ["loops_over_its_columns", "forwards_its_arguments"])
def test_a_function_that_takes_trls_objects_for_columns_is_told_so(name):
    reward = Reward(habit(name), RunContext(), asyncio.Runner())
    inputs = GroupInput(Prompt("p", {"level": 4}, ""), ["a", "b"], [[1], [2]], ["stop"] * 2)
    assert "**kwargs also holds trainer_state, log_metric and log_extra" in reward.score_now(inputs)[0].outcome


def test_a_failure_names_the_key_that_mends_it():
    with start(habit("make_from_options"), habit("get_length_reward", kwargs={"per_character": -1})) as scorer:
        first, second = score_groups(scorer, [group()])[0][0].failures.values()
    assert "set factory: true" in first
    assert "set as_messages: true" in second


def test_as_messages_gives_the_conversation_that_the_model_saw():
    plain = GroupInput(Prompt("12345", {}, ""), ["a"], [[1]], ["stop"])
    with_system = replace(plain, conversation=[{"role": "system", "content": "s"}, *CHAT])
    with start(habit("roles", as_messages=True)) as scorer:
        assert [score.reward for (score,) in score_groups(scorer, [plain, with_system])] == [11, 12]


def test_trl_s_own_rewards_give_what_they_give_when_called_directly():
    import trl.rewards

    texts, ids = ["<think>\nso\n</think>\nyes", "no"], [[5, 5, 5, 5, 2], [5, 6, 2]]
    inputs = GroupInput(Prompt(CHAT, {}, ""), texts, ids, ["stop"] * 2)
    completions = [[{"role": "assistant", "content": text}] for text in texts]
    for name, kwargs in {
        "think_format_reward": {},
        "get_repetition_penalty_reward": {"ngram_size": 2, "max_penalty": -0.5},
        "get_soft_overlong_punishment": {"max_completion_len": 6, "soft_punish_cache": 2},
    }.items():
        function = getattr(trl.rewards, name)
        expected = (function(**kwargs) if kwargs else function)(completions=completions, completion_ids=ids)
        reward = Reward(RewardConfig(function=f"trl.rewards:{name}", kwargs=kwargs), RunContext(), asyncio.Runner())
        assert [verdict.outcome for verdict in reward.score_now(inputs)] == expected
        assert expected[0] != expected[1]


def test_logged_metrics_are_averaged_over_calls_and_extras_stay_with_their_sample():
    groups = [group(texts=texts) for texts in (["a", "aaa", "aaaaaaaa"], ["b", "bb", "aaaa"], ["b", "b", "b"])]
    with start(habit("logs")) as scorer:
        *scored, too_few, text = score_groups(scorer, [*groups, group("too few"), group("text")])
    logged = {name: value for name, value in summary(scored).items() if name.startswith("logged/")}
    assert logged == {"logged/logs/length_with_a": (1 + 3 + 8 + 4) / 4, "logged/logs/longest": (8 + 4 + 1) / 3}
    assert [score.extras["logs/upper"] for score in scored[1]] == ["B", "BB", "AAAA"]
    assert json.dumps(scored[0][0].extras["logs/odd"]) == '{"array": [0, 1], "1": null, "kind": "1", "half": "?"}'
    assert too_few[0].failures == {"logs": "log_extra got 1 values of 'one' for 2 completions"}
    assert text[0].failures == {"logs": "log_metric('word', ...) needs a number, not 'high'"}


def test_verl_s_fields_become_metrics_and_extras_for_single_and_batched_functions():
    columns = {"data_source": "gsm", "reward_model": {"ground_truth": "a"}, "extra_info": {"index": 10}}
    with start(habit("compute_score"), habit("compute_score_batched", name="all", kwargs={"bonus": 100})) as scorer:
        scores = score_groups(scorer, [group(texts=["a", "b", "c", "d"], **columns)])
    assert [score.parts["all"] for score in scores[0]] == [111, 110, 110, 110]
    assert scores[0][1].extras == {"compute_score/pred": "b", "all/from": "gsm"}
    metrics = summary(scores)
    assert (metrics["logged/compute_score/acc"], metrics["logged/compute_score/reward"]) == (0.25, 7)
    assert metrics["reward"] == 110.25 - 0.5


def test_a_function_scores_only_its_sources_and_each_source_has_metrics():
    rows = {"math": group(answer="a"), "code": group(texts=["python", "c"]), "chat": group()}
    rows = [replace(row, prompt=replace(row.prompt, source=name)) for name, row in rows.items()]
    rewards = RewardConfig(function="exact_match", sources=["math"]), habit("get_language_reward", sources=["code"])
    with start(rewards[0], rewards[1].model_copy(update={"weight": 4})) as scorer:
        assert totals(scorer, *rows) == [[1, 0], [4, 0], [None, None]]
        math, code, _ = score_groups(scorer, rows)
    metrics = summary([math, code, math, math], ["math", "code", "math", "math"])
    assert metrics["reward_failures"] == 0
    assert {name: value for name, value in metrics.items() if name.startswith("source/")} == {
        "source/code/share": 0.25,
        "source/code/reward": 2,
        "source/code/reward/get_language_reward": 0.5,
        "source/code/completion_length": 3,
        "source/math/share": 0.75,
        "source/math/reward": 0.5,
        "source/math/reward/exact_match": 0.5,
        "source/math/completion_length": 3,
    }
    assert "source/math/share" not in summary([math], ["math"])
    assert summary([math], ["math"], min_sources=1)["source/math/share"] == 1
