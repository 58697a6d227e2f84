"""Whole runs with a teacher, on the trainer's ranks or behind servers."""

import json
import shutil
from unittest import mock

import pytest

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError
from megatron_grpo.learner import dealing
from megatron_grpo.learner.learner import Learner
from megatron_grpo.report import render_report
from tests.support import oracle
from tests.support.recorded import merged, read_jsonl, write_jsonl
from tests.support.runs import train, write_config
from tests.support.tiny import SPECIAL_TOKENS, tiny_tokenizer

ALONE = {
    "rewards": [],
    "rollout": {"group_size": 1, "prompts_per_step": 10},
    "eval": {"temperature": 1.0, "samples": 4},
}


def with_tokenizer(folder, copy, change):
    shutil.copytree(folder, copy)
    fields = json.loads((copy / "tokenizer.json").read_text())
    change(fields["model"]["vocab"])
    (copy / "tokenizer.json").write_text(json.dumps(fields))
    return str(copy)


def test_with_no_rewards_both_kinds_of_teacher_teach_the_same(live, teacher, prompts, serve_teacher, capsys):
    sections = merged(ALONE, {"data": {"eval": prompts}, "train": {"steps": 6}})
    config = live("local", **sections, teacher={"path": teacher}, parallel={"pipeline": 2, "data": 2})
    local, servers = train(config), [serve_teacher(teacher), serve_teacher(teacher)]
    asking = live("remote", **sections, teacher={"urls": [each.url for each in servers]})
    asked = train(asking)
    assert min(server.scored for server in servers) > 20
    assert any(259 in line["completion_ids"] or 260 in line["completion_ids"] for line in asked.rollouts)
    assert asked.column("teacher_kl") == pytest.approx(local.column("teacher_kl"), rel=1e-3)
    assert oracle.worst_error(asked.weights, local.weights)[0] < 1e-4
    held_out = [[line["teacher_kl"] for line in read_jsonl(run.folder / "eval.jsonl")] for run in (local, asked)]
    assert held_out[0] == pytest.approx(held_out[1], rel=1e-3)
    assert "before training, eval: teacher kl" in local.output
    assert "reward " not in local.output

    assert main(["eval", write_config(config)]) == 0
    assert json.loads(capsys.readouterr().out)["teacher_kl"] == pytest.approx(held_out[0][0], rel=1e-4)
    assert main(["check", write_config(config)]) == 0
    assert "Teacher: 32,096 frozen parameters in 2 layers" in capsys.readouterr().out

    assert "eval: teacher_kl" in render_report([local.folder])

    while servers:
        servers.pop().close()
    replay = merged(
        asking,
        {"output_dir": f"{asked.folder}-again", "rollout": {"engine": "replay", "replay_path": str(asked.folder)}},
    )
    assert oracle.worst_error(train(replay).weights, asked.weights)[0] == 0
    for wrong in (2.5, -9999.0):
        lines = [line | {"teacher_logprobs": [wrong] * len(line["completion_ids"])} for line in asked.rollouts]
        edited = {
            "output_dir": f"{asked.folder}-edited",
            "rollout": {"replay_path": write_jsonl(f"{asked.folder}.jsonl", lines)},
        }
        with pytest.raises(InputError, match=rf"teacher_logprobs\[0\] is {wrong:g}, which is not a log-prob"):
            megatron_grpo.train(merged(replay, edited))
    with pytest.raises(InputError, match="it needs teacher_logprobs"):
        megatron_grpo.train(
            merged(replay, {"output_dir": f"{asked.folder}-third", "rollout": {"replay_path": str(local.folder)}})
        )


def test_an_evaluation_runs_the_teacher_within_the_budget_that_the_learner_fitted(live, teacher, prompts, monkeypatch):
    sections = merged(ALONE, {"data": {"eval": prompts}, "eval": {"samples": 1}, "teacher": {"path": teacher}})
    config = live(**sections, train={"steps": 1, "micro_batch_tokens": "auto"})
    fitted, build = parse_config(merged(config, {"train": {"micro_batch_tokens": 64}})), Learner.__init__
    monkeypatch.setattr(Learner, "__init__", lambda self, _, *rest: build(self, fitted, *rest))  # as a GPU does
    monkeypatch.setattr(dealing, "Bundler", bundler := mock.Mock(wraps=dealing.Bundler))
    megatron_grpo.train(config)
    assert [call.args[0] for call in bundler.call_args_list] == [64] * 3  # a step, between two evaluations


def test_a_model_distilled_into_itself_has_no_gradient_at_any_temperature(live, tiny_model, prompts, serve_teacher):
    model = tiny_model("granite")  # it divides its logits
    cool = {"rollout": {"temperature": 0.7}, "eval": {"temperature": 0.7}, "algorithm": {"updates_per_step": 2}}
    sections = merged(ALONE, cool, {"train": {"steps": 1}, "optimizer": {"name": "sgd"}})
    local = train(live("local", "granite", **sections, teacher={"path": model}, data={"eval": prompts}))
    asked = train(live("asked", "granite", **sections, teacher={"urls": [serve_teacher(model).url]}))
    for run in (local, asked):
        assert [*run.column("grad_norm"), *run.column("teacher_kl")] == pytest.approx([0, 0], abs=1e-5)
        assert "ends its turns" not in run.output
    assert read_jsonl(local.folder / "eval.jsonl")[0]["teacher_kl"] == pytest.approx(0, abs=1e-5)


def test_a_teacher_that_ends_its_turns_otherwise_is_named_before_step_1(live, teacher, serve_teacher, tmp_path, caplog):
    pad, _, eos = SPECIAL_TOKENS
    other, tokenizer = shutil.copytree(teacher, tmp_path / "other"), tiny_tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = pad, "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    tokenizer.save_pretrained(other)
    stops = shutil.copytree(teacher, tmp_path / "stops")
    (stops / "generation_config.json").write_text('{"eos_token_id": 0}')
    for folder, theirs in ((other, pad), (stops, f"{pad} or {eos}")):
        assert main(["check", write_config(live(**ALONE, teacher={"path": str(folder)}))]) == 0
        assert f"teacher.path ends its turns with {theirs}, and the student with {eos}" in caplog.text
    run = train(live(**ALONE, teacher={"urls": [serve_teacher(other).url]}, train={"steps": 1}))
    assert f"ends its turns with {pad}, and the student with {eos}" in run.output.partition("step 1")[0]


AGENT = """
from openai import AsyncOpenAI

async def twice(base_url, api_key, model, prompt):
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range(2):  # the second call starts a row of its own
            messages = [{"role": "user", "content": f"{turn} {prompt}"}]
            await client.chat.completions.create(model=model, messages=messages)
"""


def test_a_streamed_agent_with_lora_and_no_reward_replays_under_either_teacher(live, teacher, serve_teacher, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    agent = {"function": f"{tmp_path / 'agent.py'}:twice", "max_context_tokens": 300}
    sections = {"agent": agent, "lora": {"rank": 2}, "rewards": [], "rollout": {"streaming": True, "lag": 2}}
    run = train(config := live(**sections, teacher={"urls": [serve_teacher(teacher).url]}))
    assert len(run.rollouts) == 3 * 4 * 3 * 2
    assert min(run.column("grad_norm")) > 0
    replay = {"output_dir": str(tmp_path / "replay"), "rollout": {"engine": "replay", "replay_path": str(run.folder)}}
    replayed = train(merged(config, replay, {"teacher": {"urls": [], "path": teacher}}))
    assert replayed.column("grad_norm") == pytest.approx(run.column("grad_norm"), rel=1e-4)


def test_rollouts_saved_ahead_keep_their_teachers_logprobs(live, teacher, serve_teacher):
    server = serve_teacher(teacher)
    config = live(teacher={"urls": [server.url]}, rollout={"lag": 1}, checkpoint={"every": 1, "keep": 3})
    whole = train(config)
    copy = shutil.copytree(
        whole.folder, f"{whole.folder}-resumed", ignore=shutil.ignore_patterns("run.json", "step-00000[23]", "model")
    )
    server.scored = 0
    train(config | {"output_dir": copy}).assert_identical(whole)
    assert 12 < server.scored < 24  # only step 3 was asked for, beside the checks at the start


def test_another_vocabulary_is_refused_and_a_few_more_tokens_are_not(
    live, tiny_model, teacher, serve_teacher, tmp_path
):
    def swap(vocabulary):
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]

    swapped = with_tokenizer(teacher, tmp_path / "swapped", swap)
    for section in ({"path": swapped}, {"urls": [serve_teacher(swapped).url]}):
        with pytest.raises(InputError, match=r"another vocabulary .* token 67 is 'b', and the student's is 'a'"):
            megatron_grpo.train(live(teacher=section))
    assert not (tmp_path / "run" / "metrics.jsonl").exists()

    longer, tokenizer = shutil.copytree(tiny_model("qwen3"), tmp_path / "longer"), tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(longer)
    pairs = [
        (str(longer), {"path": teacher}),
        (str(longer), {"urls": [serve_teacher(teacher).url]}),
        (teacher, {"path": str(longer)}),
    ]
    for number, (student, section) in enumerate(pairs):
        megatron_grpo.train(live(f"run-{number}", model={"path": student}, teacher=section, train={"steps": 1}))
    tokenizer.add_tokens([f"<{number}>" for number in range(1100)])
    tokenizer.save_pretrained(longer)
    with pytest.raises(InputError, match="lacks over 1,024 of the student's tokens"):
        megatron_grpo.train(live(model={"path": str(longer)}, teacher={"path": teacher}))


def test_a_teacher_that_does_not_suit_the_run_is_refused(live, tiny_model, teacher, serve_teacher):
    short, other = serve_teacher(teacher), serve_teacher(teacher)
    short.card["max_model_len"], other.card["root"] = 10, "org/another"
    for sections, message in [
        ({"teacher": {"path": tiny_model(max_position_embeddings=10)}}, "the teacher's context is 10 tokens"),
        ({"teacher": {"urls": [short.url]}}, "--max-model-len 10"),
        ({"teacher": {"urls": [serve_teacher(teacher).url, other.url]}}, "different models: another, teacher"),
        ({"teacher": {"path": "/nowhere"}}, r"teacher\.path: /nowhere is not a folder"),
        ({"teacher": {"path": teacher, "urls": [short.url]}}, "set only one"),
        ({"teacher": {"coef": 0.5}}, "coef needs path or urls"),
        ({"teacher": {"path": teacher, "coef": 0}, "rewards": []}, "nothing to learn from"),
        ({"rollout": {"group_size": 1}}, "at least 2 without a teacher"),
        ({"teacher": {"path": teacher}, "rewards": [], "rollout": {"max_refills": 1}}, "discards every group"),
    ]:
        with pytest.raises(InputError, match=message):
            megatron_grpo.train(live(**sections))
    assert main(["check", write_config(live(teacher={"path": teacher}, parallel={"pipeline": 3}))]) == 2
