import codecs
import gzip
import json
import math
from dataclasses import replace
from datetime import date
from decimal import Decimal
from functools import reduce

import numpy as np
import pytest

import megatron_grpo
from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from megatron_grpo.models.planning.memory import Models
from megatron_grpo.records import DataRow, Score
from megatron_grpo.rollout import replay
from megatron_grpo.rollout.files import format_group, parse_line, to_groups
from megatron_grpo.rollout.replay import index_replay
from tests.support import oracle
from tests.support.recorded import replay_config, skewed_records, write_jsonl
from tests.support.runs import Run

RECORDS = skewed_records(1) + skewed_records(2)


@pytest.fixture
def read(tiny_model, tmp_path):
    def steps(path, **sections):
        config = parse_config(replay_config(tiny_model(), path, tmp_path / "run", **{"train": {"steps": 2}} | sections))
        recorded = index_replay(config, Models(open_model(tiny_model()).architecture))
        return [[list(format_group(0, *each)) for each in to_groups(step.read()).items()] for step in recorded]

    return steps


def test_five_fields_train_as_the_maths_says(tiny_model, tmp_path):
    path = write_jsonl(tmp_path / "rollouts.jsonl", RECORDS)
    optimizer = {"name": "sgd", "lr": 0.1, "max_grad_norm": None}
    config = replay_config(tiny_model(), path, tmp_path / "run", train={"steps": 2}, optimizer=optimizer)
    megatron_grpo.train(config)
    model = oracle.load(tiny_model())
    losses = [oracle.train_step(model, None, skewed_records(step), {}, lr=0.1)[0][0] for step in (1, 2)]
    run = Run(config)
    assert run.column("loss") == pytest.approx(losses, abs=1e-6)
    assert run.column("logprob_gap") == [None, None]
    assert oracle.worst_error(run.weights, oracle.hub_tensors(model))[0] < 1e-6
    assert not (run.folder / "checkpoints").exists()
    assert len({path.stat().st_mode for path in (run.folder / "model").iterdir()}) == 1  # all as the umask says


def test_masked_tokens_without_log_probs_count_in_the_length_unless_an_agent_wrote_them():
    record = RECORDS[0] | {"completion_ids": [1, 2, 3], "loss_mask": [1, 0, 1], "logprobs": [-1, None, -1]}
    lines = [parse_line(json.dumps(record | more), "a line") for more in ({}, {"sampled_spans": [[0, 1], [2, 3]]})]
    assert [episode.header().completion_tokens for episode in to_groups(lines)[record["group"]]] == [3, 2]


@pytest.mark.parametrize(
    ("answer", "saved"),
    [
        ("007", "007"),
        ({"ids": (1, np.int64(2)), 3: [math.nan, np.array([0.5])]}, {"ids": [1, 2], "3": [None, [0.5]]}),
        ([Decimal("1.10"), date(2024, 2, 29), b"a\xff", "\ud83d"], ["1.10", "2024-02-29", "a\\xff", "\\ud83d"]),
        (reduce(lambda inner, _: [inner], range(300), 1), reduce(lambda inner, _: [inner], range(32), "…")),
        (["case"] * 10_000, json.dumps(["case"] * 10_000)[:4096] + "…"),
    ],
    ids=["text", "numpy", "parquet", "deep", "long"],
)
def test_any_gold_answer_and_what_rewards_logged_are_saved_and_read_back(answer, saved):
    ((episode,),) = to_groups([parse_line(json.dumps(RECORDS[0]), "a line")]).values()
    score = Score(1.0, metrics={"digits": 3.0, "ratio": math.nan}, extras={"guess": ["7", None]})
    (text,) = format_group(1, 0, (replace(episode, score=score, data_row=DataRow("a.jsonl:3", answer, "maths")),))
    assert json.loads(text, parse_constant=pytest.fail)["answer"] == saved
    (group,) = to_groups([parse_line(text, "a line")]).values()
    assert group[0].data_row == ("a.jsonl:3", saved, "maths")
    assert group[0].score == replace(score, metrics={"digits": 3.0})
    assert json.loads(next(format_group(1, 0, group)))["answer"] == saved


def test_other_spellings_read_the_same(read, tmp_path):
    expected = read(write_jsonl(tmp_path / "clean.jsonl", RECORDS))
    lines = [json.dumps(record | {"note": "a\u2028b"}, ensure_ascii=False) for record in RECORDS]
    (tmp_path / "windows.jsonl").write_bytes(codecs.BOM_UTF8 + "\r\n\r\n".join(lines).encode())
    assert read(tmp_path / "windows.jsonl") == expected
    nulls = dict.fromkeys(("finish_reason", "logprobs", "loss_mask", "rewards", "failures"))  # as a table exports gaps
    assert read(write_jsonl(tmp_path / "nulls.jsonl", [nulls | record for record in RECORDS])) == expected
    own = {"counts": {"words": 3}, "sampled_spans": "all"}  # a user's fields, by the names of ours
    own |= {"origin": [1], "source": "my notes", "metrics": {"judge": "good"}, "extras": "none"}
    assert read(write_jsonl(tmp_path / "own.jsonl", [record | own for record in RECORDS])) == expected
    interleaved = sorted(RECORDS, key=lambda record: -record["group"])
    assert read(write_jsonl(tmp_path / "interleaved.jsonl", interleaved)) == expected
    (tmp_path / "folder").mkdir()
    for step in (1, 2):
        write_jsonl(
            tmp_path / "folder" / f"step-{step + 8}.JSONL", [r | {"step": step + 8} for r in skewed_records(step)]
        )
    assert read(tmp_path / "folder") == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": ...}, "reward: Field required"),
        ({"reward": float("nan")}, "reward: .*finite number, not nan; null masks"),
        ({"reward": -1e300}, r"reward is -1e\+300, beyond"),
        ({"rewards": {"length": 1e300}}, r"rewards.length is 1e\+300, beyond"),
        ({"prompt_ids": []}, "prompt_ids: .*at least 1"),
        ({"thinned": True}, "logging.rollout_groups left out"),
        ({"completion_ids": [1.5]}, "completion_ids.0: .*integer"),
        ({"completion_ids": [-1]}, "completion_ids.0: "),
        ({"completion_ids": [261]}, "token id 261 is outside"),
        ({"completion_ids": [5] * 3000}, "the sequence has 3011 tokens, over max_position_embeddings"),
        ({"loss_mask": [1]}, "loss_mask has 1 entries for 8"),
        ({"loss_mask": [0.5] * 8}, "loss_mask.0: "),
        ({"logprobs": [-1.0] * 7 + [None]}, r"logprobs\[7\] is None on a loss token"),
        ({"finish_reason": "abort"}, "finish_reason: .*, not 'abort'"),
    ],
)
def test_a_broken_last_line_is_named_before_step_1(read, tmp_path, change, message):
    last = {key: value for key, value in (RECORDS[-1] | change).items() if value is not ...}
    with pytest.raises(InputError, match=f"rollouts.jsonl:26: {message}"):
        read(write_jsonl(tmp_path / "rollouts.jsonl", [*RECORDS[:-1], last]))


@pytest.mark.parametrize(
    ("records", "sections", "message"),
    [
        (RECORDS, {"train": {"steps": 3}}, "holds 2 step.*set train.steps=2"),
        ([], {}, "holds 0 step"),
        ([RECORDS], {}, "rollouts.jsonl:1: .* each line must be one JSON object"),
        (skewed_records(1) + skewed_records(3), {}, "has no step 2"),
        (RECORDS, {"algorithm": {"updates_per_step": 3}}, "4 groups, which algorithm.updates_per_step"),
        (RECORDS, {"algorithm": {"importance": "token"}}, "importance weights need logprobs"),
    ],
)
def test_rollouts_that_do_not_fit_the_config_are_refused(read, tmp_path, records, sections, message):
    with pytest.raises(InputError, match=message):
        read(write_jsonl(tmp_path / "rollouts.jsonl", records), **sections)


def test_lines_that_look_like_two_recordings_are_named(read, tmp_path, caplog):
    def with_last(*changes):
        return write_jsonl(tmp_path / "rollouts.jsonl", [*RECORDS, *(RECORDS[-1] | change for change in changes)])

    read(with_last({"episode": 9}, {"episode": 9, "prompt_ids": [9, 9]}))
    assert not caplog.messages
    read(with_last({"prompt_ids": [9, 9]}, {"episode": 9}, {"episode": 9}, {"episode": 9}))
    differs, repeats = caplog.messages
    assert "rollouts.jsonl:27: prompt_ids differ" in differs
    assert "rollouts.jsonl:29: it repeats an earlier row" in repeats
    with pytest.raises(InputError, match=r"jsonl:28: reward is 2.0, but .*jsonl:27 has 1.0"):
        read(with_last({"episode": 9, "reward": 1}, {"episode": 9, "reward": 2}))


def test_a_run_does_not_overwrite_what_it_replays(read, tmp_path):
    (tmp_path / "run" / "rollouts").mkdir(parents=True)
    write_jsonl(tmp_path / "run" / "rollouts" / "step-000001.jsonl", RECORDS)
    with pytest.raises(InputError, match="where this run writes its own"):
        read(tmp_path / "run")


def test_a_stray_copy_of_a_file_is_refused(read, tmp_path):
    for name in ("steps.jsonl", "steps (1).jsonl"):
        write_jsonl(tmp_path / name, RECORDS)
    with pytest.raises(InputError, match=r"steps \(1\).jsonl and .*steps.jsonl hold the same rollouts"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_rollouts_that_were_saved_again_read_the_same(read, tmp_path, encoding, newline):
    lines = [json.dumps(record | {"note": "é漢" * 300}, ensure_ascii=False) + "\n" for record in RECORDS]
    (tmp_path / "saved.jsonl").write_text("".join(lines), encoding, newline=newline)
    assert read(tmp_path / "saved.jsonl") == read(write_jsonl(tmp_path / "clean.jsonl", RECORDS))


def test_a_compressed_file_and_an_endless_line_are_refused(read, tmp_path, monkeypatch):
    write_jsonl(path := tmp_path / "rollouts.jsonl", RECORDS)
    (tmp_path / "packed.jsonl").write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(InputError, match=r"packed.jsonl is compressed"):
        read(tmp_path / "packed.jsonl")
    monkeypatch.setattr(replay, "MAX_LINE", 10_000)
    with path.open("ab") as file:
        file.truncate(5 << 30)
    with pytest.raises(InputError, match=r"rollouts.jsonl:27: a line may hold 10,000 characters"):
        read(path)
