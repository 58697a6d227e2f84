"""No figure, and no choice of the best checkpoint, gains by episodes that have no reward."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_grpo.config import load_config
from megatron_grpo.outputs.best import choose_step, natural_mode
from megatron_grpo.records import AGENT, AgentCounts, EpisodeHeader, Score
from megatron_grpo.rollout.summary import cost_keys, summarize_episodes, tally_means
from megatron_grpo.telemetry.progress import describe_evaluation

CRASHED = Score(None, failures={AGENT: "crashed"})
FAILED = Score(None, {"f": None}, {"f": "raised"})
UNGRADED = Score(None, {"f": None})


def episode(score, source=None, tokens=8):
    score = score if isinstance(score, Score) else Score(score, {"f": score}, metrics={"f/m": score})
    return EpisodeHeader(score, tokens, tokens, "stop", 0, AgentCounts(tokens, 0, 0), source)


def result(step, scores):
    episodes = list(map(episode, scores))
    sizes = {"step": step, "prompts": len(scores), "samples": 1}
    return sizes | summarize_episodes(episodes) | {"tallies": tally_means(episodes)}


@pytest.mark.parametrize("lost", [CRASHED, FAILED, UNGRADED])
def test_one_solved_and_nine_lost_is_a_tenth_in_every_mean_reward(lost):
    metrics = summarize_episodes([episode(score, "a") for score in [1.0] + [lost] * 9], min_sources=1)
    assert [metrics[key] for key in ("reward", "reward/f", "source/a/reward", "source/a/reward/f")] == [0.1] * 4
    assert [metrics[key] for key in ("unscored", "unscored/f", "source/a/unscored")] == [9] * 3


def test_a_lost_episode_counts_as_the_worst_where_rewards_are_negative_or_lower_is_better():
    assert summarize_episodes([episode(-1.0), episode(-3.0), episode(CRASHED)])["reward"] == pytest.approx(-7 / 3)
    config = load_config("quickstart", ["rewards=[{function: exact_match, name: f, weight: -1}]"])
    metrics = summarize_episodes([episode(1.0), episode(3.0), episode(CRASHED)], costs=cost_keys(config))
    assert metrics["reward/f"] == pytest.approx(7 / 3)
    assert cost_keys(load_config("quickstart", ["checkpoint={best: eval/a/reward, best_mode: min}"])) == {"reward"}


def test_a_function_is_not_charged_for_prompts_that_are_not_its_own_and_what_it_skipped_is_shown():
    others = Score(1.0, {"f": None, "g": 1.0})
    episodes = [episode(1.0, "a"), episode(others, "a"), episode(others, "b"), episode(CRASHED, "b")]
    metrics = summarize_episodes(episodes)
    assert (metrics["reward/f"], metrics["unscored/f"]) == (1, 1)
    shown = describe_evaluation(result(1, [1.0, others, others]) | {"set": "test", "pass_on": None})
    assert "2 unscored by f" in shown


def test_a_crash_does_not_pass_for_a_short_episode():
    metrics = summarize_episodes([episode(1.0, tokens=8), episode(CRASHED, tokens=1)])
    assert (metrics["completion_length"], metrics["turns"], metrics["agent_failures"]) == (8, 8, 1)


@pytest.mark.parametrize("key", ["reward", "reward/f", "logged/f/m"])
@pytest.mark.parametrize(
    ("mode", "worse", "better"),
    [
        ("max", [1.0] + [FAILED] * 9, [1.0] * 9 + [0.0]),
        ("max", [1.0] + [CRASHED] * 9, [1.0] + [0.0] * 9),  # a tie
        ("max", [1.0] * 5 + [0.0] * 5, [1.0] * 9 + [CRASHED]),
        ("max", [1.0] + [CRASHED] * 9, [1.0, -1.0] * 5),
        ("max", [-1.0] + [CRASHED] * 9, [-2.0] * 10),
        ("max", [-5.0] * 10, [-1.0] * 9 + [CRASHED]),
        ("min", [0.1] + [UNGRADED] * 9, [0.5] * 10),
        ("min", [0.5] * 10, [0.1] * 9 + [UNGRADED]),
    ],
)
def test_the_best_evaluation_neither_wins_by_its_losses_nor_loses_by_one(key, mode, worse, better):
    assert choose_step([result(1, worse), result(2, better)], {1, 2}, key, mode) == 2
    assert choose_step([result(1, better), result(2, worse)], {1, 2}, key, mode) == 1


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.integers(-3, 3), min_size=2, max_size=8), st.sampled_from(["max", "min"]), st.data())
def test_losing_episodes_never_beats_the_same_evaluation_whole(rewards, mode, data):
    lost = data.draw(st.sets(st.sampled_from(range(len(rewards))), min_size=1))
    thinned = [CRASHED if index in lost else reward for index, reward in enumerate(rewards)]
    assert choose_step([result(1, thinned), result(2, rewards)], {1, 2}, "reward", mode) == 2


def test_a_figure_that_left_lost_episodes_out_is_ranked_with_them():
    sizes = {"prompts": 10, "samples": 1}
    results = [sizes | {"step": 1, "unscored": 9, "x": 1.0}, sizes | {"step": 2, "unscored": 0, "x": 0.9}]
    assert choose_step(results, {1, 2}, "x", "max") == 2


def test_our_own_metrics_know_which_way_is_better():
    modes = dict.fromkeys(["reward", "pass@4", "reward/right", "source/a/reward", "logged/right/acc"], "max")
    modes |= dict.fromkeys(["teacher_kl", "truncated", "unscored", "agent_failures", "source/a/reward/cost"], "min")
    modes |= dict.fromkeys(["completion_length", "turns", "reward_std"])
    assert {key: natural_mode(key, {"right": 1, "cost": -0.1}) for key in modes} == modes
