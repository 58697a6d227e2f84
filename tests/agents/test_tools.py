"""Tools and environments in their real processes, around a scripted model."""

import json
import os
import signal

import psutil
import pytest

from megatron_grpo.agents.processes import pool
from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError
from megatron_grpo.records import AGENT, AgentCounts
from megatron_grpo.rewards.workers.calls import GroupInput, Rating
from tests.support.agents.stage import OLD_MISTRAL, PROGRAMS, Script, agent_config, call, staged, trained
from tests.support.runs import is_gone, wait_for

TOOLS = [f"{PROGRAMS}:{name}" for name in ("add", "echo", "misbehave")]
REWARDS = [{"function": f"{PROGRAMS}:roles"}]
DESCRIBED = [{"prompt": "You have add: Add two numbers."}]
OWN_ADD = {"type": "function", "function": {"name": "add", "description": "This row's own words."}}


def misbehave(how):
    return call("misbehave", json.dumps({"how": how}))


def results(attempt):
    return [message["content"] for message in attempt.messages if message["role"] == "tool"]


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(pool, "GRACE_SECONDS", 1.0)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    rows = [{"prompt": "What is it?", "tools": own} for own in (None, ["echo"], [OWN_ADD], [])]
    agent = {"tools": TOOLS, "max_turns": 3, "max_context_tokens": 3000}
    with staged(tmp_path_factory.mktemp("tools"), agent, rows, rewards=REWARDS) as stage:
        yield stage


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with staged(tmp_path_factory.mktemp("tools"), {"tools": TOOLS, "timeout": 1.5}, rewards=REWARDS) as stage:
        yield stage


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    agent = {"environment": f"{PROGRAMS}:Counter", "environment_kwargs": {"step": 2}, "tools": TOOLS[:1], "timeout": 3}
    rewards = [{"function": f"{PROGRAMS}:counted", "weight": 0.5}]
    with staged(
        tmp_path_factory.mktemp("counter"), agent, [{"prompt": "Count.", "target": 4}], rewards=rewards
    ) as stage:
        yield stage


def test_plain_and_async_tools_answer_in_order_and_only_replies_are_trained(tools):
    attempt, script = tools.play(call("echo", '{"text": "hi"}') + "\n" + call("add", '{"a": 1, "b": 2}'), "It is 3.")
    assert [(m["role"], m.get("name"), m["content"]) for m in attempt.messages] == [
        ("assistant", None, ""),
        ("tool", "echo", "hi"),
        ("tool", "add", "3"),
        ("assistant", None, "It is 3."),
    ]
    assert (script.requests[0].prompt_ids, script.requests[0].seed) == (tools.codec.encode(tools.task.data.train[0]), 7)
    assert '"description": "Add two numbers."' in script.seen(0)
    assert (trained(attempt), attempt.text, attempt.counts) == (script.sampled, "It is 3.", AgentCounts(2, 2, 0))
    assert [row.finish_reason for row in attempt.rows] == ["stop"]


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (call("add", "{1"), "the tool call is malformed"),
        (call("subtract"), "there is no tool 'subtract'; the tools are add, echo, misbehave"),
        (call("add", '{"a": 1}'), "missing 1 required positional argument"),
        (misbehave("raise"), "KeyError: 'lost'"),
        (misbehave("exit"), "SystemExit: 3"),
    ],
)
def test_a_failed_call_is_told_to_the_model_and_counted(tools, reply, told):
    attempt, script = tools.play(reply, "Sorry.")
    assert told in results(attempt)[0]
    assert results(attempt)[0] in script.seen()
    assert (attempt.counts, attempt.failures, len(attempt.rows)) == (AgentCounts(2, 1, 1), {}, 1)


def test_each_kind_of_error_in_a_tool_is_logged_once(counter, caplog):
    counter.play(*[call("add", '{"a": 1, "b": "x"}')] * 2, "Done.")
    (warning,) = caplog.messages
    assert warning.startswith('the tool add failed, and the model is told so: "TypeError: unsupported operand')


def test_a_call_that_never_ends_is_told_to_the_model_and_the_next_one_works(impatient):
    replies = [misbehave("loop"), call("echo", '{"text": "hang"}'), misbehave("freeze")]
    scripts = [Script(impatient.codec, reply, call("echo", '{"text": "hi"}'), "Done.") for reply in replies]
    for attempt in impatient.play_all(map(impatient.episode, scripts)):
        assert results(attempt) == ["{'error': 'the tool timed out after 1.5 s'}", "hi"]
        assert attempt.counts == AgentCounts(3, 2, 1)


def test_a_crash_costs_only_its_episode_among_hundreds(tools):
    replies = [misbehave("crash" if index == 17 else "pid") for index in range(200)]
    attempts = tools.play_all(tools.episode(Script(tools.codec, reply, "Done.")) for reply in replies)
    crashed = attempts.pop(17)
    assert crashed.failures == {AGENT: "ended its process (exit code 9)"}
    assert len(trained(crashed)) > 20
    assert not any(attempt.failures for attempt in attempts)
    assert len({results(attempt)[0] for attempt in attempts}) == 199


def test_a_process_or_the_host_that_dies_between_episodes_costs_none(tools):
    for find in (lambda process: process, psutil.Process.parent):
        process = psutil.Process(int(results(tools.play(misbehave("pid"), "Done.")[0])[0]))
        others = process.parent().children()
        os.kill((victim := find(process)).pid, signal.SIGKILL)
        wait_for(lambda: all(map(is_gone, [victim] if victim is process else [victim, *others])))  # noqa: B023
        assert results(tools.play(call("add", '{"a": 1, "b": 2}'), "Done.")[0]) == ["3"]


def test_odd_results(tools):
    assert results(tools.play(misbehave("fork"), misbehave("fork"), "Done.")[0]) == ["parent", "parent"]
    assert "a?b" in tools.play(misbehave("surrogate"), "Done.")[1].seen()
    draws = [results(tools.play(misbehave("random"), "Done.", seed=seed)[0]) for seed in (1, 2, 1)]
    assert draws[0] == draws[2] != draws[1]


@pytest.mark.parametrize(
    ("reply", "settings", "turns"),
    [
        (call("add", '{"a": 1, "b": 2}'), {}, 3),
        (call("add", '{"a": 1, "b": 2}'), {"max_new_tokens": 9}, 1),
        (misbehave("flood"), {}, 1),
        (call("echo", json.dumps({"text": "x" * 1000})), {"max_new_tokens": 1100}, 1),
    ],
    ids=["turns", "tokens", "flood", "context"],
)
def test_an_episode_that_meets_a_limit_is_truncated_and_ends_with_its_reply(tools, reply, settings, turns):
    attempt, script = tools.play(reply, **settings)
    assert (attempt.rows[-1].finish_reason, attempt.counts.turns, attempt.failures) == ("length", turns, {})
    assert (attempt.messages[-1]["role"], trained(attempt)) == ("assistant", script.sampled)
    assert all(len(r.prompt_ids) + r.sampling.max_new_tokens <= 3000 for r in script.requests)


def test_a_row_names_or_describes_its_own_tools(tools):
    attempt, script = tools.play(call("add", '{"a": 1, "b": 2}'), "Done.", row=1)
    assert "Repeat a text." in script.seen(0)
    assert "Add two" not in script.seen(0)
    assert "there is no tool 'add'" in results(attempt)[0]
    attempt, script = tools.play(call("add", '{"a": 1, "b": 2}'), "Done.", row=2)
    assert "This row's own words." in script.seen(0)
    assert results(attempt) == ["3"]
    assert "<tools>" not in tools.play("Done.", row=3)[1].seen()


def test_tools_that_a_message_describes_are_not_shown_again(tmp_path):
    with staged(tmp_path, {"tools": TOOLS[:1]}, DESCRIBED, rewards=REWARDS) as stage:
        attempt, script = stage.play(call("add", '{"a": 1, "b": 2}'), "Done.")
        assert (results(attempt), script.seen().count("Add two numbers.")) == (["3"], 1)
        assert script.requests[0].prompt_ids == stage.codec.encode(stage.task.data.train[0])


def test_deepseek_calls_the_tools_that_its_system_prompt_describes(tmp_path):
    data = {"system_prompt": DESCRIBED[0]["prompt"]}
    reply = '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{"a": 1, "b": 2}<｜tool▁call▁end｜>'
    with staged(tmp_path, {"tools": TOOLS[:1]}, template="deepseekv3_v5", rewards=REWARDS, data=data) as stage:
        attempt, _ = stage.play(reply + "<｜tool▁calls▁end｜>", "Done.")
        assert (results(attempt), len(attempt.rows)) == (["3"], 1)


def test_closing_ends_all_that_the_tools_started_and_a_strict_template_hears_of_a_malformed_call(tmp_path):
    with staged(tmp_path, {"tools": TOOLS}, template=OLD_MISTRAL, rewards=REWARDS) as stage:
        replies = "[TOOL_CALLS] [{", '[TOOL_CALLS] [{"name": "misbehave", "arguments": {"how": "leave"}}]', "Done."
        attempt, _ = stage.play(*replies)
        assert [message["role"] for message in attempt.messages] == [
            "assistant",
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
        left = psutil.Process(int(results(attempt)[0]))
        started = [left, *left.parents()[:2]]
    wait_for(lambda: all(map(is_gone, started)))


def test_a_trl_environment_is_new_for_each_episode_and_rewards_can_read_it(counter):
    attempts = []
    for calls in (2, 1):
        attempt, script = counter.play(*[call("increment")] * calls, "Done.")
        attempts.append(attempt)
    assert "Count. Reach 4.<|im_end|>" in script.seen(0)
    assert [tool["function"]["name"] for tool in counter.agent.description.tools] == ["add", "freeze", "increment"]
    assert list(map(results, attempts)) == [["2", "4"], ["2"]]
    snapshots = [attempt.environment for attempt in attempts]
    group = GroupInput(counter.task.data.train[0], ["", ""], [[], []], ["stop"] * 2, None, snapshots)
    scores = counter.loop.run(
        counter.task.scorer.score_group(group, {"Counter": [Rating(each.reward) for each in attempts]})
    )
    assert [(s.reward, s.parts) for s in scores] == [
        (3, {"counted": 4, "Counter": 1}),
        (1, {"counted": 2, "Counter": 0}),
    ]


def test_a_reward_gets_the_list_that_a_tool_returned_and_the_model_its_text(tmp_path):
    with staged(tmp_path, {"tools": [f"{PROGRAMS}:query"]}, rewards=[{"function": f"{PROGRAMS}:rows_seen"}]) as stage:
        attempt, script = stage.play(call("query"), "Done.")
        group = GroupInput(stage.task.data.train[0], [""], [[]], ["stop"], [attempt.messages])
        assert stage.loop.run(stage.task.scorer.score_group(group))[0].reward == 1
    assert "[('ash', datetime.date(2020, 1, 2))]" in script.seen()


def test_an_environment_that_has_to_be_killed_fails_its_episode(counter):
    assert counter.play(call("freeze"), "Done.")[0].failures == {AGENT: "timed out after 3 s (agent.timeout)"}


def test_skyrl_gyms_own_environment_runs_unchanged(tmp_path):
    agent = {"environment": "skyrl_gym.envs.gsm8k.multi_turn_env:GSM8kMultiTurnEnv", "max_turns": 4}
    with staged(tmp_path, agent, [{"prompt": "6 * 7?", "reward_spec": {"ground_truth": "42"}}]) as stage:
        attempt, script = stage.play("#### 41", "the <tool_call> is text", "#### 42")
        assert attempt.reward == pytest.approx(0.2 / 4 + 0 + 1)
        assert [message["role"] for message in attempt.messages] == ["assistant", "user"] * 2 + ["assistant"]
        assert (len(attempt.rows), attempt.rows[0].finish_reason, trained(attempt)) == (1, "stop", script.sampled)
        cut, _ = stage.play("#### 42 and so on", max_new_tokens=8)
        assert (cut.reward, cut.rows[0].finish_reason) == (1, "length")


@pytest.mark.parametrize(
    ("agent", "settings", "cause"),
    [
        ({"tools": [f"{PROGRAMS}:ad"]}, {}, "agent.tools.0: .* has no function 'ad'"),
        ({"tools": [f"{PROGRAMS}:undocumented"]}, {}, "undocumented needs type hints and a docstring"),
        ({"tools": TOOLS[:1] * 2}, {}, "two tools are named add"),
        ({"tools": TOOLS}, {"template": "smollm2"}, "leaves the tools out"),
        *(({"tools": TOOLS}, {"template": name}, "leaves the tools out") for name in ("gemma3", "deepseekv3_v4")),
        ({"tools": TOOLS[:1]}, {"template": "gemma3", "rows": DESCRIBED}, "does not show a tool's result"),
        ({"tools": TOOLS[:1]}, {"template": "phi3", "rows": DESCRIBED}, "does not show a tool's result"),
        ({"tools": TOOLS[:1]}, {"template": "muse_spark"}, "no known format for tool calls"),
        ({"tools": TOOLS[:1]}, {"template": "phi4_mini", "rows": DESCRIBED}, "no known format for tool calls"),
        ({"tools": TOOLS}, {"rows": [{"prompt": "a", "tools": ["ad"]}]}, "rows.jsonl:1: .*did you mean add"),
        ({"environment": f"{PROGRAMS}:Counter"}, {}, "needs the column 'target'"),
        ({"environment": f"{PROGRAMS}:Unscored"}, {"rewards": []}, "has no get_reward"),
        ({"environment": "builtins:dict"}, {}, "needs the method reset"),
        ({"environment": f"{PROGRAMS}:Nagging", "tools": TOOLS}, {}, "runs its own tools"),
        (
            {"environment": f"{PROGRAMS}:Unscored"},
            {"rows": [{"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]},
            "ends with an assistant message",
        ),
    ],
)
def test_a_mistake_is_refused_before_any_episode(tmp_path, agent, settings, cause):
    with pytest.raises(InputError, match=cause), staged(tmp_path, agent, **{"rewards": REWARDS} | settings):
        pass


@pytest.mark.parametrize(
    ("agent", "sections", "cause"),
    [
        ({"tools": TOOLS, "function": "a:b"}, {}, "cannot be combined"),
        ({"tools": ["add"]}, {}, "file.py:name or module:name"),
        ({"tools": TOOLS}, {"rewards": []}, "rewards needs at least one function"),
        ({"tools": TOOLS}, {"data": {"assistant_prefix": "So"}}, "assistant_prefix"),
        ({"tools": TOOLS, "max_context_tokens": 256}, {}, "no room for a prompt"),
        ({"tools": TOOLS, "max_turns": 2}, {"algorithm": {"overlong_buffer": 513}}, "max_new_tokens × agent.max_turns"),
    ],
)
def test_a_config_that_cannot_work_is_refused(tmp_path, agent, sections, cause):
    with pytest.raises(InputError, match=cause):
        parse_config(agent_config(tmp_path, agent, **{"rewards": REWARDS} | sections))
