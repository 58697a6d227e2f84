"""Whole runs through real vLLM."""

import json

import psutil
import pytest
import yaml
from transformers import AutoModelForCausalLM

from tests.support.sweep import swept_after
from tests.support.vllm.servers import command, real_executable, unsynced_gap, wait_for, wait_until_gone

pytestmark = pytest.mark.vllm
STEPS = 3
REWARD = """
def mean_id(completion_ids, **columns):
    return [sum(ids) / len(ids) / 256 for ids in completion_ids]
"""


@pytest.fixture
def config(tmp_path, model_folder):
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": f"{n} + 1 ="}) + "\n" for n in range(4)))
    values = {
        "output_dir": "run",
        "model": {"path": str(model_folder)},
        "data": {"train": "prompts.jsonl", "eval": "prompts.jsonl"},  # evaluating needs the last weights
        "rewards": [{"function": "reward.py:mean_id"}],
        "rollout": {
            "engine": "vllm",
            "prompts_per_step": 4,
            "group_size": 4,
            "max_new_tokens": 4,
            "temperature": 0.7,
            "bucket_mib": 0.02,
        },
        "vllm": {"executable": real_executable()},
        "train": {"steps": STEPS},
        "optimizer": {"lr": 0.01},
        "checkpoint": {"every": None},
    }
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(values))
    return path


def attach(urls):
    return f"vllm.urls=[{','.join(urls)}]"


def metrics(config):
    path = config.parent / "run" / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def train(config, *overrides):
    with command(log := config.with_suffix(".log"), "train", config, *overrides) as process:
        assert process.wait(600) == 0, log.read_text()
    return metrics(config)


def wait_for_steps(config, process, count):
    wait_for(lambda: len(metrics(config)) >= count or process.poll() is not None)
    assert process.poll() is None, config.with_suffix(".log").read_text()


def assert_serves_the_export(urls, config, model_folder):
    exported, first = map(AutoModelForCausalLM.from_pretrained, (config.parent / "run" / "model", model_folder))
    for url in urls:
        assert unsynced_gap(exported, url) < 1e-4
        assert unsynced_gap(first, url) > 0.1


TP, PP = "parallel.tensor=2", "parallel.pipeline=2"


@pytest.mark.parametrize(
    ("layout", "transport"),
    swept_after(
        3, [(PP, "broadcast"), (TP, "shared"), (PP, "folder"), (TP, "broadcast"), (PP, "shared"), (TP, "folder")]
    ),
)
def test_both_servers_follow_a_sharded_trainer(config, urls, model_folder, layout, transport):
    steps = train(config, attach(urls), layout, f"vllm.transport={transport}")
    assert len(steps) == STEPS
    assert ("sent by each pipeline stage" in config.with_suffix(".log").read_text()) == ("pipeline" in layout)
    assert max(step["logprob_gap"] for step in steps) < 1e-4
    assert_serves_the_export(urls, config, model_folder)


def test_two_leaders_overlap_generation_with_training(config, urls, model_folder):
    steps = train(config, attach(urls), "parallel.data=2", "rollout.lag=1")
    assert [step["staleness"] for step in steps] == [0, 1, 1]
    assert steps[0]["logprob_gap"] < 1e-4 < steps[1]["logprob_gap"]
    assert_serves_the_export(urls, config, model_folder)


def test_a_streamed_run_changes_weights_under_its_requests_and_replays(config, urls, model_folder):
    streamed = ["parallel.data=2", "rollout.streaming=true", "rollout.lag=2", "rollout.max_new_tokens=64"]
    steps = train(config, attach(urls), *streamed, "train.steps=5")
    assert max(step["staleness"] for step in steps) in (1, 2)
    assert [step["unscored"] for step in steps] == [0] * 5
    assert_serves_the_export(urls, config, model_folder)
    run, again = config.parent / "run", config.parent / "again"
    replay = ["rollout.engine=replay", f"rollout.replay_path={run / 'rollouts'}", f"output_dir={again}"]
    train(config, *streamed, "train.steps=5", *replay)
    assert (again / "model" / "model.safetensors").read_bytes() == (run / "model" / "model.safetensors").read_bytes()


def test_a_streamed_agent_trains_the_tokens_that_the_servers_sampled(config, urls, model_folder):
    agent = [
        "agent.function=tests.support.agents.clients:summarises",
        "agent.max_turns=3",
        "agent.max_context_tokens=128",
    ]
    streamed = ["parallel.data=2", "rollout.streaming=true", "rollout.lag=1", "rollout.max_new_tokens=8"]
    steps = train(config, attach(urls), *agent, *streamed)
    assert all(step["turns"] > 2 and not step["agent_failures"] for step in steps)
    assert steps[0]["logprob_gap"] < 1e-4
    assert_serves_the_export(urls, config, model_folder)


def test_a_colocated_run_is_killed_with_its_server_and_resumed_and_outlives_the_next_one(config):
    """One test, because each start of a server costs half a minute."""
    log, overrides = config.with_suffix(".log"), ["vllm.colocate=true", "checkpoint.every=1", "optimizer.lr=0.001"]
    with command(log, "train", config, *overrides, "train.steps=100000", "parallel.tensor=2") as trainer:
        wait_for_steps(config, trainer, STEPS)
        started = psutil.Process(trainer.pid).children(recursive=True)
        assert any("EngineCor" in process.name() for process in started)
        trainer.kill()
    wait_until_gone(started)
    before = len(metrics(config))

    with command(log, "train", config, *overrides, "train.steps=100000") as trainer:
        wait_for_steps(config, trainer, before + 2)
        started = psutil.Process(trainer.pid).children(recursive=True)
        next(process for process in started if "EngineCor" in process.name()).kill()
        wait_for_steps(config, trainer, len(metrics(config)) + 3)
        trainer.terminate()
        trainer.wait(120)
    wait_until_gone(started)
    assert "server-0.log:\n" in log.read_text().partition("again (1 of 3 tries)")[0]
    steps = metrics(config)
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert max(step["logprob_gap"] for step in steps) < 1e-4

    # The checkpoints are whole: the run goes on from the last.
    resumed = train(config, "checkpoint.every=1", f"train.steps={len(steps) + 1}", "rollout.engine=torch")
    assert resumed[:-1] == steps
