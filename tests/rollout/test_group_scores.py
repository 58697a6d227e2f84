"""What each role and each call of a group gets from an agent's result."""

from types import SimpleNamespace

import pytest

from megatron_grpo.rollout.group_scores import score_episodes
from megatron_grpo.rollout.groups import Draw, GroupRunner
from tests.support.agents.stage import Script, opening, staged

GAMES = "tests.support.agents.games"
PLAYERS = [":x", ":o", ":judge"]
# The roles of the calls, the result, and then each role's reward or the start of its failure.
CASES = [
    (["", ""], "{'score': 1, 'turns': {ids[1]: 0.5}}", {None: 1.5}),
    (["", ""], "{'turns': [0.25, None]}", {None: 0.25}),
    ([":user", "", ":user"], "2", {"user": None, None: 2}),
    (PLAYERS, "{'roles': {'x': 1, 'o': -1, 'judge': None, 'silent': 3}}", {"x": 1, "o": -1, "judge": None}),
    (PLAYERS, "{'score': 9, 'roles': {'x': 1}, 'turns': {ids[1]: 2}}", {"x": 1, "o": 2, "judge": None}),
    (PLAYERS, "None", {"x": None, "o": None, "judge": None}),
    (["-large:7b"], "1", {None: 1}),
    ([""], "{'reward': 1}", {None: "returned {'reward': 1}, which has no score, turns or roles"}),
    ([""], "{'turns': {'chatcmpl-1': 1}}", {None: "turns has 'chatcmpl-1', which is neither"}),
    ([""], "{'turns': [1, 2]}", {None: "turns has 1, which is neither"}),
    ([""], "{'turns': {ids[0]: float('nan')}}", {None: "returned nan"}),
    ([":x"], "{'roles': ['x']}", {"x": "roles is ['x'], not a dict"}),
    ([":x", ":o"], "{'roles': {'X': 1}}", dict.fromkeys("xo", "its calls were made as x, o, and")),
    ([":x/y"], "1", {None: "BadRequestError"}),
]
ENDINGS = [(PLAYERS, "{'roles': {'x': -2, 'o': 3}}"), (PLAYERS, "1 / 0"), (PLAYERS * 2, "1")]


def rows(cases):
    return [{"prompt": ".", "roles": roles, "result": result} for roles, result, *_ in cases]


def scored(stage, numbers):
    episodes = stage.play_all(stage.roles(Script(stage.codec, lambda seen: seen[-31:-22]), row) for row in numbers)
    scores = stage.loop.run(score_episodes(stage.task, stage.task.data.train[0], episodes, 0))
    return list(zip((attempt.role for roles in episodes for attempt in roles), scores, strict=True))


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    agent = {"function": f"{GAMES}:returning", "max_turns": 4, "concurrency": 2}
    with staged(tmp_path_factory.mktemp("roles"), agent, rows(ENDINGS + CASES)) as stage:
        yield stage


@pytest.mark.parametrize("case", range(len(CASES)), ids=[result for _, result, _ in CASES])
def test_a_result_rewards_its_roles_or_fails_with_the_cause(stage, case):
    scores, expected = dict(scored(stage, [len(ENDINGS) + case])), CASES[case][2]
    assert list(scores) == list(expected)
    for role, score in scores.items():
        if isinstance(expected[role], str):
            assert score.reward is None
            assert next(iter(score.failures.values())).startswith(expected[role])
        else:
            assert (score.reward, score.failures) == (expected[role], {})


def test_an_episode_that_fails_or_runs_out_costs_only_the_roles_that_its_group_trains(stage):
    outcomes = [(role, score.reward, bool(score.failures)) for role, score in scored(stage, range(3))]
    assert outcomes == [
        *[("x", -2, False), ("o", 3, False), ("judge", None, False)],
        *[("x", None, True), ("o", None, True), ("judge", None, False)],
        *[("x", -2, False), ("o", 0, False), ("judge", None, False)],
    ]


def test_a_group_that_all_ran_out_counts_for_each_role_and_trains_none(stage):
    engine = SimpleNamespace(loop=stage.loop, sample=Script(stage.codec, "a"), forget_prefixes=lambda: None)
    draws, sampling = [Draw(stage.task.data.train[2], 0, 1, 0)], opening(stage.codec).sampling
    group = GroupRunner(engine, stage.task, 0).start(draws, 1, sampling, "train", 0)[0].result()
    assert [(each.role, each.score.reward, each.header().loss_tokens) for each in group] == [
        (role, 0, 0) for role in ("x", "o", "judge")
    ]


def test_reward_functions_see_each_trained_roles_own_replies(tmp_path):
    cases = [([":first", "", ":judge"], "{'roles': {'first': 100}}")]
    rewards = [{"function": f"{GAMES}:last_reply_length"}]
    with staged(tmp_path, {"function": f"{GAMES}:returning"}, rows(cases), rewards=rewards) as stage:
        episode = stage.loop.run(stage.roles(Script(stage.codec, "a", "bb", "ccc")))
        scores = stage.loop.run(score_episodes(stage.task, stage.task.data.train[0], [episode], 0))
    assert [score.reward for score in scores] == [101, 2, None]


def test_calls_keep_their_order_when_a_helper_speaks_between_two_of_one_row(tmp_path):
    with staged(tmp_path, {"function": f"{GAMES}:delegates"}) as stage:
        attempt, script = stage.play("a", "bb", "ccc")
    calls = [
        (row.completion_ids[first:stop].tolist(), reward) for row in attempt.rows for first, stop, reward in row.calls
    ]
    assert calls == [(completion.ids, reward) for completion, reward in zip(script.completions, (1, 2, 3), strict=True)]
    assert [row.prompt_ids.tolist() for row in attempt.rows] == [request.prompt_ids for request in script.requests]
    assert attempt.reward == 7


def test_a_function_that_ran_out_with_no_result_has_no_calls_to_compare(tmp_path):
    agent, cases = {"function": f"{GAMES}:returning", "max_turns": 1}, [([""], "{'turns': [-1]}"), (["", ""], "1")]
    with staged(tmp_path, agent, rows(cases), algorithm={"turn_weight": 1}) as stage:
        finished, ran_out = (stage.play("a", row=row)[0] for row in (0, 1))
    assert [[row.calls for row in each.rows] for each in (finished, ran_out)] == [[((0, 2, -1),)], [()]]
