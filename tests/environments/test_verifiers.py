"""The adapter against the real `verifiers`, around a scripted model and in a real run. The taskset is sums.py."""

import importlib
import json
import os

import pytest

import megatron_grpo
from megatron_grpo.errors import InputError
from megatron_grpo.records import AGENT
from tests.support import ROOT
from tests.support.agents.stage import Script, call, staged, trained
from tests.support.runs import Run

pytestmark = pytest.mark.clients

FUNCTION = "megatron_grpo.environments.verifiers:play"
TASKSETS = ROOT / "tests/support/environments/tasksets"
ENVS = {
    "tools": {"taskset": {"task": {"tools": {"colocated": False}}}},
    "capped": {"taskset": {"task": {"tools": {"colocated": False}}}, "agent": {"max_turns": 1}},
    "simulated": {"id": "user-sim"},
    "judged": {"taskset": {"task": {"asks_a_judge": True}}},
}


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TASKSETS)
        patch.setenv("PYTHONPATH", str(TASKSETS), prepend=os.pathsep)
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))  # where verifiers has its folders
        yield importlib.import_module(FUNCTION.partition(":")[0])  # only `make test-clients` has verifiers


@pytest.fixture(scope="module")
def play(adapter, tmp_path_factory):
    (row,) = adapter.tasks("sums?addend=2&limit=1")
    rows = [row | {"env": env} for env in ENVS.values()]
    with staged(tmp_path_factory.mktemp("verifiers"), {"function": FUNCTION, "max_turns": 3}, rows, "qwen3") as stage:

        def play(name, *replies):
            script = Script(stage.codec, *replies)
            return stage.loop.run(stage.roles(script, list(ENVS).index(name))), script

        yield play


def test_tasks_become_rows_with_distinct_prompts(adapter):
    rows = list(adapter.tasks("sums?addend=2&limit=3"))
    assert [row["prompt"] for row in rows] == ["What is 20 + 2?", "What is 30 + 2?", "What is 20 + 2? (task 2)"]
    assert [json.loads(row["task"])["answer"] for row in rows] == [22, 32, 22]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("sums", "never end"), ("sums?limit=x", "positive integer"), ("sums?adend=2", "adend"), ("gone", "not found")],
)
def test_a_source_that_gives_no_tasks_is_refused_with_the_cause(adapter, source, cause):
    with pytest.raises(InputError, match=cause):
        list(adapter.tasks(source))


def test_a_task_with_tools_is_one_row_with_its_weighted_reward_and_its_metrics(play):
    (attempt,), script = play("tools", "<think>\nhm\n</think>\n\n" + call("calculator_add", '{"a":20,"b":2}'), "22")
    assert (attempt.failures, attempt.reward, len(attempt.rows), trained(attempt)) == ({}, 2, 1, script.sampled)
    assert attempt.metrics == {"correct": 1, "style": 0, "environment_turns": 2}
    assert all(words in script.seen() for words in ("Be brief.", "What is 20 + 2?", "<tool_response>\n22\n"))
    assert '"bash"' not in script.seen()


def test_an_episode_that_runs_out_of_turns_is_left_to_be_scored(play):
    (attempt,), _ = play("tools", call("calculator_add", '{"a":20,"b":2}'))
    assert (attempt.failures, attempt.reward, attempt.is_unfinished, attempt.counts.turns) == ({}, None, True, 3)


@pytest.mark.sweep
def test_at_verifiers_own_limit_the_task_scores_it(play):
    (attempt,), _ = play("capped", "22" + call("calculator_add", '{"a":20,"b":2}'))
    assert (attempt.failures, attempt.reward, attempt.counts.turns) == ({}, 2, 1)


def test_each_agent_is_a_role_and_a_simulated_user_gets_no_reward(play):
    attempts, _ = play("simulated", "Add 20 and 2.", "22", "###DONE###")
    assert [(each.role, each.reward, each.counts.turns) for each in attempts] == [
        ("user", None, 2),
        ("assistant", 2, 1),
    ]
    assert attempts[1].metrics["assistant_user_turns"] == 2


def test_a_judge_in_the_tasks_own_code_reaches_no_hosted_service(play):
    (attempt,), _ = play("judged", "22")
    assert "not that of a running episode" in attempt.failures[AGENT]


def kept_local(given, **data):
    """It only reads the config, and starts nothing."""
    import verifiers.v1 as vf
    from verifiers.v1.utils.loaders import resolve_env_config

    from megatron_grpo.environments.verifiers_local import keep_local

    given = given | {"taskset": given.get("taskset", {}) | {"id": "sums"}}
    return keep_local(resolve_env_config(json.loads(json.dumps(given))), given, vf.Task(vf.TaskData(**data)))


@pytest.mark.parametrize(
    ("agent", "data", "expected"),
    [
        ({}, {}, ("null", "subprocess")),
        ({}, {"image": "python"}, ("bash", "docker")),
        ({"harness": {"id": "bash"}}, {}, ("bash", "docker")),
        ({"runtime": {"type": "subprocess"}}, {}, ("bash", "subprocess")),
        ({"runtime": {"type": "prime"}}, {}, ("bash", "prime")),
    ],
)
def test_a_runtime_is_local_and_a_shell_is_in_a_container_unless_the_config_says_otherwise(
    adapter, agent, data, expected
):
    config = kept_local({"agent": agent}, **data)
    assert (config.agent_harnesses()["agent"].id, config.agent.runtime.type) == expected


def test_a_judge_needs_a_base_url(adapter):
    judge, url = {"id": "reference"}, "http://127.0.0.1:1/v1"
    with pytest.raises(ValueError, match=r"env\.taskset\.task\.judges\.0 would use a hosted service.* base_url"):
        kept_local({"taskset": {"task": {"judges": [judge]}}})
    config = kept_local({"taskset": {"task": {"judges": [judge | {"base_url": url}]}}})
    assert config.taskset.task.judges[0].base_url == url


def test_a_run_trains_on_a_taskset(adapter, tiny_model, tmp_path):
    settings = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": str(tiny_model("qwen3"))},
        "data": {"train": "generated:verifiers:sums?limit=2"},
        "agent": {"function": FUNCTION, "function_kwargs": {"env": {"agent": {"max_turns": 1}}}},
        "rollout": {"prompts_per_step": 1, "group_size": 3, "max_new_tokens": 4},
        "train": {"steps": 1},
    }
    megatron_grpo.train(settings)
    (metrics,) = Run(settings).metrics
    assert (metrics["agent_failures"], metrics["unscored"], metrics["grad_norm"] > 0) == (0, 0, True)
    assert metrics["reward"] == pytest.approx(2 * metrics["logged/play/correct"] + metrics["logged/play/style"] / 2)
