"""Whole runs of SFT, on a tiny model."""

import csv
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.config import load_config, parse_config
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import load_data
from megatron_grpo.errors import InputError
from megatron_grpo.report import render_report
from tests.support import oracle
from tests.support.layouts import named
from tests.support.recorded import merged, write_jsonl
from tests.support.runs import Run, train, write_config
from tests.support.sweep import swept_after


def chat(number):
    rounds = [(f"Question {number}.{turn}?", "Yes" + "!" * (number + turn)) for turn in range(1 + number % 3)]
    pairs = ([{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in rounds)
    return [{"role": "system", "content": "Answer with feeling."}, *(message for pair in pairs for message in pair)]


def records_of(folder, numbers):
    """One line for each reply, from transformers alone."""
    tokenizer, records = transformers.AutoTokenizer.from_pretrained(folder), []
    for group, messages in enumerate(map(chat, numbers)):
        for end in range(2, len(messages), 2):
            seen = tokenizer.apply_chat_template(messages[:end], add_generation_prompt=True, return_dict=False)
            reply = [*tokenizer.encode(messages[end]["content"], add_special_tokens=False), tokenizer.eos_token_id]
            records.append({"group": group, "episode": 0, "reward": 0, "prompt_ids": seen, "completion_ids": reply})
    return records


def loss_of(model, records):
    with torch.no_grad():
        return -torch.cat([oracle.forward(model, record)[0] for record in records]).mean().item()


@pytest.fixture
def config(tiny_model, tmp_path):
    def config(name="run", **sections):
        files = {
            key: write_jsonl(tmp_path / f"{key}.jsonl", [{"messages": chat(number)} for number in numbers])
            for key, numbers in (("train", range(8)), ("eval", range(8, 11)))
        }
        base = {
            "output_dir": str(tmp_path / name),
            "model": {"path": tiny_model("qwen3")},
            "data": files | {"shuffle": False},
            "algorithm": {"objective": "sft"},
            "rollout": {"prompts_per_step": 4, "temperature": 0.5, "max_new_tokens": 6},
            "train": {"steps": 2, "micro_batch_tokens": 200},
            "optimizer": {"name": "sgd", "lr": 0.1, "max_grad_norm": None},
        }
        return merged(base, sections)

    return config


@pytest.mark.parametrize(
    ("parallel", "reduction"),
    swept_after(
        2,
        [
            ({}, "token_mean"),
            ({"data": 2, "pipeline": 2}, "sequence_mean"),
            ({"data": 3}, "token_mean"),
            ({"tensor": 2, "context": 2, "sequence": True}, "constant"),
        ],
    ),
    ids=named,
)
def test_the_weights_and_both_losses_are_the_oracles(config, parallel, reduction):
    settings = config(parallel=parallel, algorithm={"reduction": reduction, "updates_per_step": 2})
    run, folder = train(settings), settings["model"]["path"]
    model, held_out = oracle.load(folder), records_of(folder, range(8, 11))
    losses = [loss_of(model, held_out)]
    for metrics, numbers in zip(run.metrics, (range(4), range(4, 8)), strict=True):
        updates = oracle.train_step(model, None, records_of(folder, numbers), settings["algorithm"], 0.1, 6)
        assert [update["loss"] for update in metrics["updates"]] == pytest.approx(
            [loss for loss, _ in updates], rel=1e-5
        )
        assert "reward" not in metrics
    assert oracle.worst_error(run.weights, oracle.hub_tensors(model))[0] < 1e-6
    logged = [json.loads(line)["loss"] for line in (run.folder / "eval.jsonl").read_text().splitlines()]
    assert logged == pytest.approx([*losses, loss_of(model, held_out)], rel=1e-5)
    assert len(run.rollouts) == 8  # a conversation is one row


def test_it_resumes_replays_keeps_the_best_and_is_evaluated_checked_verified_and_reported(config, tmp_path, capsys):
    sections = {
        "optimizer": {"name": "adamw", "lr": 0.01},
        "eval": {"every": 1},
        "checkpoint": {"best": "eval/eval/loss"},
    }
    whole, parts = config("whole", **sections), config("parts", train={"steps": 1}, **sections)
    result = megatron_grpo.train(whole)
    megatron_grpo.train(parts)
    megatron_grpo.train(merged(parts, {"train": {"steps": 2}}))
    assert oracle.worst_error(Run(parts).weights, Run(whole).weights)[0] == 0
    replay = {
        "rollout": {"engine": "replay", "replay_path": whole["output_dir"]},
        "output_dir": str(tmp_path / "again"),
    }
    megatron_grpo.train(merged(whole, replay))
    assert oracle.worst_error(Run(replay).weights, Run(whole).weights)[0] == 0

    first, _, last = result.evaluations
    assert last["loss"] < first["loss"]
    assert megatron_grpo.evaluate(whole, checkpoint="best") == [last]
    assert megatron_grpo.evaluate(whole) == [first]
    assert all(text in render_report([result.folder]) for text in ("eval: loss", "model, trained"))
    capsys.readouterr()
    assert main(["check", write_config(config("new"))]) == main(["verify", write_config(whole)]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("⟦Yes⟧", "samples nothing", "SFT needs none"))


def test_the_recipe_trains_an_adapter_samples_its_evaluation_and_goes_on_to_rl(one_layer_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = ["data.eval_split=2", "train.steps=1", "rollout.prompts_per_step=2", "rollout.max_new_tokens=4"]
    taught = megatron_grpo.train(load_config("sft", [*small, f"model.path={one_layer_model}", "lora.rank=2"]))
    assert all(math.isfinite(result["loss"]) and result["pass@1"] == 0 for result in taught.evaluations)
    assert taught.adapter_path.is_dir()
    reinforced = load_config("sft_then_rl", small)
    assert reinforced.model.path == str(taught.model_path)
    assert megatron_grpo.train(reinforced).metrics[0]["loss_tokens"] > 0


def test_chats_with_no_gold_answer_give_their_loss_beside_a_benchmark_that_is_sampled(config, tmp_path):
    chats, sums = config()["data"]["eval"], write_jsonl(tmp_path / "sums.jsonl", [{"prompt": "1+1", "answer": "2"}])
    settings = config(
        data={"eval": {"chats": chats, "sums": sums}, "eval_split": 2}, rewards=[{"function": "exact_match"}]
    )
    found = {result["set"]: result.keys() & {"loss", "reward"} for result in megatron_grpo.evaluate(settings)}
    assert found == {"chats": {"loss"}, "sums": {"reward"}, "held_out": {"loss"}}
    with pytest.raises(InputError, match="gives only its loss"):
        megatron_grpo.train(settings | {"checkpoint": {"best": "eval/chats/reward"}})
    with pytest.raises(InputError, match="can score no evaluation set"):
        megatron_grpo.evaluate(config(rewards=settings["rewards"]))


def test_each_form_of_trls_data_gives_the_same_conversation(tmp_path):
    messages = chat(1)
    forms = {
        "whole": {"messages": messages},
        "beside a prompt": {"prompt": "Question 1.0?", "Messages": messages},
        "pair": {"prompt": messages[:-1], "completion": messages[-1:]},
    }
    for name, row in forms.items():
        paths = [tmp_path / f"{name}.{extension}" for extension in ("jsonl", "json", "parquet", "csv")]
        write_jsonl(paths[0], [row])
        paths[1].write_text(json.dumps([row]))
        pq.write_table(pa.Table.from_pylist([row]), paths[2])
        with paths[3].open("w", newline="") as file:
            csv.writer(file).writerows([row, map(json.dumps, row.values())])
        for prompt in load_data(DataConfig(train=list(map(str, paths))), 0, for_sft=True).train:
            assert (prompt.content, prompt.demonstration) == (messages[:-1], (messages[-1:], name != "pair")), (
                prompt.origin
            )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "All in one."}, "no column 'prompt' among text.*SFT data has messages"),
        ({"prompt": "Q", "response": "A"}, "or a completion under 'completion' .data.completion_key."),
        ({"prompt": chat(1)[:-1], "response": "A"}, "or a completion under 'completion'"),
        ({"messages": chat(0)[:-1]}, "SFT needs `messages` with an assistant message"),
        ({"messages": chat(0)[:0:-1]}, "no assistant message here is one that the model could be taught"),
        ({"prompt": "Q", "completion": " "}, "the completion is empty"),
        ({"prompt": "Q", "completion": chat(0)[:-1]}, "the completion has no assistant message"),
        (
            {"prompt": "Q", "completion": "A" * 50_000},
            "this row has 50,00. tokens, over the limit of .*the model's context",
        ),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_refused_before_step_1(config, tmp_path, row, cause):
    settings = config(data={"train": write_jsonl(tmp_path / "bad.jsonl", [{"messages": chat(0)}, row])})
    with pytest.raises(InputError, match=f"bad.jsonl:2: .*{cause}"):
        megatron_grpo.train(settings)
    assert not (tmp_path / "run").exists()


def test_settings_that_need_sampled_rollouts_are_refused(config):
    with pytest.raises(InputError, match="sft trains on given completions, so it cannot use a teacher"):
        parse_config(config(teacher={"path": "a/b"}))
