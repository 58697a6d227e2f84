"""Whole runs with agents, on a tiny model."""

import json
import re
import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import transformers

import megatron_grpo
from megatron_grpo.agents.conversation import dialogue
from megatron_grpo.agents.conversation.transcript import to_rows
from megatron_grpo.cli.main import main
from megatron_grpo.credit import assignment
from megatron_grpo.credit.turns import call_advantages
from megatron_grpo.engines.embedded import EmbeddedEngine
from megatron_grpo.errors import RunError
from megatron_grpo.report import render_report
from tests.support import oracle
from tests.support.agents.stage import PROGRAMS, agent_config
from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.runs import Run, train, write_config
from tests.support.tiny import save_tiny_model

SGD = {"name": "sgd", "lr": 0.1, "max_grad_norm": None}
GAMES = "tests.support.agents.games"
SUMMARISES = {"function": "tests.support.agents.clients:summarises", "max_turns": 3}
NAGGING = {"environment": f"{PROGRAMS}:Nagging", "environment_kwargs": {"remark": "<b>more</b>"}, "max_turns": 3}


@pytest.fixture(scope="module")
def terse_model(tmp_path_factory):
    """One token in eight ends a reply."""
    return str(save_tiny_model(tmp_path_factory.mktemp("terse"), "qwen3", eos_token_id=list(range(2, 261, 8))))


@pytest.fixture
def config(terse_model, tmp_path):
    def config(agent, name="run", **sections):
        base = {
            "output_dir": str(tmp_path / name),
            "model": {"path": terse_model},
            "data": {"train": write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"row {row}"} for row in range(10)])},
            "agent": agent,
            "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 12, "temperature": 0.9},
            "train": {"steps": 2, "micro_batch_tokens": 48},
            "optimizer": SGD,
        }
        return merged(base, sections)

    return config


def by_episode(rollouts):
    episodes = defaultdict(list)
    for line in rollouts:
        episodes[line["step"], line["group"], line["episode"]].append(line)
    return list(episodes.values())


def test_an_agent_that_rewrites_its_history_trains_what_was_sampled_as_the_oracle_does_at_any_layout(
    config, monkeypatch, caplog
):
    sampled, sample = [], EmbeddedEngine.sample

    async def recording(self, request):
        completion = await sample(self, request)
        sampled.extend((*request.prompt_ids, *completion.ids[: end + 1]) for end in range(len(completion.ids)))
        return completion

    monkeypatch.setattr(EmbeddedEngine, "sample", recording)
    algorithm = {"reduction": "constant", "overlong_buffer": 20}
    alone = config(SUMMARISES, algorithm=algorithm)
    megatron_grpo.train(alone)
    run = Run(alone)
    assert sum("temperature: overridden" in message for message in caplog.messages) == 1
    loss_tokens = [
        (*line["prompt_ids"], *line["completion_ids"][: end + 1])
        for line in run.rollouts
        for end, is_trained in enumerate(line["loss_mask"])
        if is_trained
    ]
    assert sorted(loss_tokens) == sorted(sampled)
    assert {len(lines) for lines in by_episode(run.rollouts)} == {1, 2}
    for lines in by_episode(run.rollouts):
        excess = max(0, sum(sum(row["loss_mask"]) for row in lines) - (3 * 12 - 20))
        assert lines[0]["reward"] == pytest.approx(lines[0]["rewards"]["summarises"] - excess / 20)
    assert min(run.column("reward/overlong_penalty")) < 0
    assert max(run.column("logprob_gap")) < 1e-5

    model = oracle.load(alone["model"]["path"])
    for step, metrics in enumerate(run.metrics, 1):
        records = [line for line in run.rollouts if line["step"] == step]
        for line in records:
            expected = oracle.forward(model, line, 0.9)[0]
            assert [value for value in line["logprobs"] if value is not None] == pytest.approx(
                expected.tolist(), abs=1e-4
            )
        assert metrics["completion_length"] * 8 == metrics["loss_tokens"]
        oracle.train_step(model, None, records, algorithm, lr=0.1, max_new_tokens=36, temperature=0.9)
    assert oracle.worst_error(run.weights, oracle.hub_tensors(model))[0] < 1e-6

    spread = train(config(SUMMARISES, "spread", algorithm=algorithm, parallel={"data": 2, "tensor": 2}))
    assert [line["completion_ids"] for line in spread.rollouts] == [line["completion_ids"] for line in run.rollouts]
    assert oracle.worst_error(spread.weights, run.weights)[0] < 1e-6
    assert spread.output.count("overridden") == 1


def test_an_environment_streams_resumes_replays_evaluates_and_is_reported(config, tmp_path, capsys):
    sections = {
        "rollout": {"streaming": True, "lag": 2},
        "data": {"eval_split": 2},
        "algorithm": {"mask_truncated": True},
    }
    streamed = config(NAGGING, **sections)
    megatron_grpo.train(streamed)
    streamed["train"]["steps"] = 4
    megatron_grpo.train(streamed)
    run = Run(streamed)
    assert run.column("step") == [1, 2, 3, 4]
    assert 1 < max(run.column("turns")) <= 3
    assert set(run.column("agent_failures")) == set(run.column("tool_calls")) == {0}
    assert {(line["finish_reason"], any(line["loss_mask"])) for line in run.rollouts} == {
        ("stop", True),
        ("length", False),
    }
    last = read_jsonl(run.folder / "eval.jsonl")[-1]
    assert (last["step"], last["pass_on"]) == (4, "Nagging")

    replay = {"engine": "replay", "replay_path": str(run.folder)}
    replayed = merged(streamed, {"output_dir": str(tmp_path / "again"), "rollout": replay})
    megatron_grpo.train(replayed)
    assert oracle.worst_error(Run(replayed).weights, run.weights)[0] == 0
    for key in ("turns", "completion_length", "truncated", "grad_norm"):
        assert Run(replayed).column(key) == run.column(key)

    capsys.readouterr()
    assert main(["eval", write_config(streamed), f"model.path={run.folder / 'model'}"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["reward"], result["turns"]) == (last["reward"], last["turns"])

    page = render_report([run.folder])
    turns = re.findall(r'<div class="turn (\w+)"><small>([^<]+)</small>\s*<pre>\n(.*?)</pre>', page, re.DOTALL)
    assert {(kind, label.partition(", reward")[0]) for kind, label, _ in turns} == {
        ("trained", "model, trained"),
        ("untrained", "model, masked"),
        ("untrained", "context"),
    }
    assert all(("&lt;b&gt;more" in text) == (label == "context") for _, label, text in turns)


def test_groups_saved_ahead_are_trained_after_a_resume_unless_the_agent_has_changed(config, monkeypatch, caplog):
    whole, parts = (config(NAGGING, name, rollout={"lag": 1}, checkpoint={"every": 1}) for name in ("whole", "parts"))
    megatron_grpo.train(whole)
    changed = merged(parts, {"output_dir": parts["output_dir"] + "-changed", "agent": {"max_turns": 1}})
    megatron_grpo.train(parts)
    for name in ("run.json", "model", "checkpoints/step-000002"):
        path = Run(parts).folder / name
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(parts["output_dir"], changed["output_dir"])
    megatron_grpo.train(merged(parts, {"agent": {"concurrency": 1}}))
    assert "drawn again" not in caplog.text
    assert Run(parts).column("turns") == Run(whole).column("turns")
    assert oracle.worst_error(Run(parts).weights, Run(whole).weights)[0] < 1e-6
    megatron_grpo.train(changed)
    assert "drawn again, because of agent.max_turns: 3 -> 1" in caplog.text
    assert Run(changed).column("turns")[1] == 1


def test_an_agent_that_always_fails_stops_the_run_with_the_cause(config):
    with pytest.raises(RunError, match=r"the agent failed in all 8 episodes.*agent.environment_kwargs has no 'remark'"):
        megatron_grpo.train(config(NAGGING | {"environment_kwargs": {}}))


def test_verify_covers_an_agents_rows_and_sees_a_wrong_context_or_mask(config, capsys, monkeypatch):
    path = write_config(config(SUMMARISES, algorithm={"reduction": "constant"}))
    assert main(["verify", path]) == 0
    assert re.search(r"agent loss tokens .* 72 sampled in 6 rows", capsys.readouterr().out)
    faults = {
        "agent log-probs": lambda row, first: replace(row, prompt_ids=first.prompt_ids),
        "agent loss tokens": lambda row, first: replace(row, loss_mask=np.ones_like(row.loss_mask)),
    }
    for name, fault in faults.items():

        def faulty(*arguments, fault=fault):
            rows = to_rows(*arguments)
            return tuple(fault(row, rows[0]) for row in rows)

        monkeypatch.setattr(dialogue, "to_rows", faulty)
        assert main(["verify", path]) != 0
        assert f"mismatch in: {name}" in capsys.readouterr().err


def test_check_shows_the_tools_and_what_the_template_keeps(tmp_path, capsys):
    agent, prompts = {"environment": f"{PROGRAMS}:Counter"}, [{"prompt": "Count.", "target": 0}]
    config = agent_config(tmp_path, agent, prompts, "qwen3", rewards=[{"function": f"{PROGRAMS}:counted"}])
    save_tiny_weights(config["model"]["path"])
    assert main(["check", write_config(config)]) == 0
    shown = capsys.readouterr().out
    for text in (
        '{"type": "function", "function": {"name": "increment"',
        "Count. Reach 0.",
        "the agent's own reward is 1",
        "After a user's message, the chat template rewrites earlier turns",
        "After a tool's result, the chat template keeps earlier turns",
        "(counted 0)",
    ):
        assert text in shown
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Count.", "target": "many"}])
    assert main(["check", write_config(config)]) == 2
    assert "rows.jsonl:1: the agent failed: ValueError: invalid literal" in capsys.readouterr().err


def save_tiny_weights(folder):
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(
        folder
    )


def test_self_play_trains_each_role_and_call_as_the_oracle_does_and_replays_at_another_layout(config, capsys):
    algorithm = {"turn_weight": 0.5, "turn_discount": 0.9, "reduction": "sequence_mean"}
    agent = {"function": f"{GAMES}:duel", "function_kwargs": {"rounds": 2}, "concurrency": 3}
    played = config(agent, algorithm=algorithm, data={"eval_split": 2}, eval={"samples": 2, "temperature": 1})
    megatron_grpo.train(played)
    run, model = Run(played), oracle.load(played["model"]["path"])
    seeds = set()
    for lines in by_episode(run.rollouts):
        roles = {line["role"]: line for line in lines}
        assert list(roles) == ["x", "judge", "o"]
        assert (roles["judge"]["reward"], any(roles["judge"]["loss_mask"])) == (None, False)
        facts = {key.removeprefix("duel/"): value for key, value in lines[0]["metrics"].items()}
        seeds.add((facts["step"], facts["group"], facts.pop("seed")))
        assert facts == {key: lines[0][key] for key in ("step", "group", "episode")} | {"is_evaluation": 0}
        turns = [turn for line in lines if line["role"] == "o" for turn in line["turns"]]
        assert [reward for _, _, reward in turns] == [(stop - first) / 10 for first, stop, _ in turns]
        own = 5 - (facts["episode"] + facts["group"]) % 2
        assert (len(turns), roles["o"]["reward"]) == (2, pytest.approx(own + turns[0][2] + turns[1][2]))
    assert len(seeds) == len({seed for _, _, seed in seeds}) == 4
    for step, metrics in enumerate(run.metrics, 1):
        records = [line for line in run.rollouts if line["step"] == step]
        oracle.train_step(model, None, records, algorithm, lr=0.1, temperature=0.9)
        assert (metrics["unscored"], metrics["turns"], "role/judge/reward" in metrics) == (0, 2, False)
        assert metrics["reward"] == pytest.approx((metrics["role/x/reward"] + metrics["role/o/reward"]) / 2)
    assert oracle.worst_error(run.weights, oracle.hub_tensors(model))[0] < 1e-6
    last = read_jsonl(run.folder / "eval.jsonl")[-1]
    assert (last["logged/duel/is_evaluation"], last["logged/duel/step"], last["unscored"]) == (1, 2, 0)

    replay = {"rollout": {"engine": "replay", "replay_path": str(run.folder)}, "parallel": {"data": 2}}
    again = train(merged(played, replay, {"output_dir": f"{run.folder}-again"}))
    assert oracle.worst_error(again.weights, run.weights)[0] < 1e-6
    assert [line.get("turn_advantages") for line in again.rollouts] == [
        line.get("turn_advantages") for line in run.rollouts
    ]
    assert again.column("role/o/reward") == run.column("role/o/reward")

    page = render_report([run.folder])
    assert all(text in page for text in ("By role", "<small>judge</small>", "model, trained, reward 0."))
    assert main(["check", write_config(played)]) == 0
    assert "the role judge has 1 call(s) in 1 row(s), and no reward" in capsys.readouterr().out


def test_verify_sees_a_wrong_credit_for_roles_or_calls(config, capsys, monkeypatch):
    path = write_config(config(SUMMARISES, algorithm={"turn_weight": 0.5, "turn_discount": 0.8}))
    assert main(["verify", path]) == 0
    faults = {
        "peers_in": lambda group: [list(range(len(group)))],
        "call_advantages": lambda peers, config: call_advantages(peers, config.model_copy(update={"turn_discount": 1})),
    }
    for name, fault in faults.items():
        with monkeypatch.context() as patch:
            patch.setattr(assignment, name, fault)
            assert main(["verify", path]) != 0
        assert "gradients" in capsys.readouterr().err


def test_each_source_has_its_own_agent_and_a_group_faces_one_task_through_a_streamed_resume(config, tmp_path):
    path = write_jsonl(tmp_path / "mixed.jsonl", [{"prompt": f"row {row}"} for row in range(10)])
    steps = {"environment": f"{GAMES}:Steps", "environment_kwargs": {"steps": 3}}
    mixture = {"dice": {"path": path}, "steps": {"path": path, "agent": steps}, "plain": {"path": path, "agent": {}}}
    sections = {
        "data": {"train": None, "mixture": mixture, "eval_split": 1},
        "rewards": [{"function": "tests.support.custom:high_tokens", "sources": ["plain"]}],
        "rollout": {"prompts_per_step": 3, "streaming": True, "lag": 1},
        "algorithm": {"turn_weight": 1},
    }
    mixed = config({"environment": f"{GAMES}:Dice"}, **sections)
    megatron_grpo.train(mixed)
    megatron_grpo.train(merged(mixed, {"train": {"steps": 3}}))
    run, tasks = Run(mixed), defaultdict(set)
    model = oracle.load(mixed["model"]["path"])
    for lines in by_episode(run.rollouts):
        first, turns = lines[0], [turn for line in lines for turn in line.get("turns", ())]
        owner = {"dice": "Dice", "steps": "Steps", "plain": "high_tokens"}[first["source"]]
        assert {name: value for name, value in first["rewards"].items() if value is not None} == {
            owner: first["reward"]
        }
        assert bool(turns) == (owner != "high_tokens")
        if owner == "Steps":
            assert sum(reward for _, _, reward in turns) == pytest.approx(first["reward"])
        if owner != "high_tokens":
            tasks[first["step"], first["group"]].add(first["metrics"].get("Steps/seed", first["prompt"]))
    assert {len(each) for each in tasks.values()} == {1}
    assert len(set.union(*tasks.values())) == len(tasks) > 3
    for step in (1, 2, 3):
        records = [line for line in run.rollouts if line["step"] == step]
        oracle.train_step(model, None, records, {"turn_weight": 1, "importance": "token"}, lr=0.1, temperature=0.9)
    assert oracle.worst_error(run.weights, oracle.hub_tensors(model))[0] < 1e-5
    last = read_jsonl(run.folder / "eval.jsonl")[-1]
    assert (last["reward/Dice"], last["logged/Dice/sides"], last["unscored"]) == (0.5, 6, 0)
