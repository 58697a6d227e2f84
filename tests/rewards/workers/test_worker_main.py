"""Calls of async functions share a process, and still fail alone."""

import psutil
import pytest

from tests.support.rewards.scoring import group, reward, score_groups, start, totals


def test_calls_overlap_up_to_the_limit_beside_a_plain_function():
    rewards = reward("meets_others", kwargs={"company": 5}), reward("runs_its_own_loop", weight=100)
    with start(*rewards, concurrency=5) as scorer:
        assert totals(scorer, *[group()] * 12) == [[105, 105]] * 12


def test_a_hung_call_ends_its_process_once_the_others_in_it_have_finished():
    with start(reward("obeys_later"), timeout=3, concurrency=2) as scorer:
        hung, *others = score_groups(
            scorer, [group("hang"), group("slow"), group("slow")]
        )  # the last outlasts the first
        assert hung[0].failures == {"obeys_later": "timed out after 3 s (scoring.timeout)"}
        [process] = {scores[0].reward for scores in others}
        assert totals(scorer, group())[0][0] != process
        assert not psutil.pid_exists(int(process))


@pytest.mark.parametrize(("order", "cause"), [("die", "exit code 3"), ("block forever", "timed out after 2 s")])
def test_a_call_that_takes_its_process_down_fails_alone(order, cause):
    with start(reward("obeys_later"), timeout=2) as scorer:
        culprit, *others = score_groups(scorer, [group(order), group(), group()])
    assert cause in culprit[0].failures["obeys_later"]
    assert [scores[0].failures for scores in others] == [{}, {}]


def test_blocking_calls_do_not_use_up_each_others_time():
    with start(reward("obeys_later"), timeout=3) as scorer:
        assert [scores[0].failures for scores in score_groups(scorer, [group("block")] * 10)] == [{}] * 10
