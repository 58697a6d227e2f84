"""A run deletes or overwrites only what it wrote, and names what it cannot write."""

import errno
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import megatron_grpo
from megatron_grpo.checkpoint import durable, store
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.learner.learner import Learner
from megatron_grpo.models.storage import tensor_files
from megatron_grpo.outputs.folder import RunFolder
from megatron_grpo.telemetry.loggers import open_loggers
from tests.support import FIXTURES, oracle
from tests.support.recorded import merged
from tests.support.runs import Run


def plant(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return files


def contents(folder):
    return {name: (folder / name).read_bytes() for name in durable.file_names(folder) if name != ".lock"}


@pytest.mark.parametrize(
    "files",
    [
        {"run.json": b'{"tool": "other"}', "model/weights.bin": b"theirs"},
        {"run.json": b'{"state": "running", "step": 3, "loss": 0.5}'},
        {"run.json": b'{"state": "running", "step": 3}', "model/model.safetensors": b"theirs"},
        {"run.json": b"[]"},
        {"metrics.jsonl": b'{"step": 1}\n'},
        {"rollouts/step-000001.jsonl": b"{}\n"},
        {".model.partial/notes": b"theirs"},
        {"STOP": b"a list of stop words"},
    ],
    ids=lambda files: "+".join(files),
)
def test_another_programs_folder_is_refused_before_anything_is_written(replayed, folder, files):
    plant(folder, files)
    with pytest.raises(InputError, match="choose another output_dir"):
        megatron_grpo.train(replayed())
    assert contents(folder) == files
    assert not (folder / ".lock").exists()


@pytest.mark.parametrize(
    ("name", "sections"),
    [
        ("eval.jsonl", {"data": {"eval": "run/eval.jsonl"}}),
        ("eval.jsonl", {"data": {"eval": {"mine": ["generated:addition", "run/*.jsonl"]}}}),
        ("metrics.jsonl", {"data": {"train": "link.jsonl"}}),
        ("rollouts/step-000002.jsonl", {"data": {"train": "run/rollouts"}}),
        ("metrics.jsonl", {"rollout": {"engine": "replay", "replay_path": "run/metrics.jsonl"}}),
        (".model.partial/a.py", {"rewards": [{"function": "run/.model.partial/a.py:grade"}]}),
    ],
)
def test_an_input_that_is_one_of_the_runs_own_files_is_refused(live, tmp_path, monkeypatch, name, sections):
    monkeypatch.chdir(tmp_path)
    files = plant(Path("run"), {"run.json": b'{"state": "stopped", "step": 1}', name: b'{"prompt": "mine"}\n'})
    os.link(Path("run", name), "link.jsonl")
    with pytest.raises(InputError, match=r"is one of the files that the run in .* writes"):
        megatron_grpo.train(merged(live(**sections), {"output_dir": "run"}))
    assert contents(Path("run")) == files


def test_a_users_files_stay_where_they_are_through_a_run_and_its_extension(replayed, folder, monkeypatch):
    monkeypatch.setattr(store, "_LARGE_BYTES", 0)
    sections = {"checkpoint": {"keep": 1}}
    names = ["config.yaml", ".lock", ".old.removed/a", ".draft.partial", "checkpoints/.old.removed/a", "superseded/1/a"]
    mine = plant(folder, dict.fromkeys(names, b"mine\r\n\xff"))
    megatron_grpo.train(replayed(train={"steps": 1}, **sections))
    first, old = Run(replayed()).weights, "checkpoints/step-000001"
    names = ["model/README.md", "model/onnx/model.safetensors", "rollouts/.a.partial", "rollouts/step-9.jsonl"]
    names += [f"{old}/tensors/notes", "checkpoints/step-0/a"]
    mine |= plant(folder, dict.fromkeys(names, b"mine"))
    (folder / "model" / "link").symlink_to("README.md")
    (folder / "STOP").write_text("the node is needed")
    megatron_grpo.train(replayed(train={"steps": 2}, **sections))
    assert (folder / "superseded" / "3" / "STOP").read_text() == "the node is needed"
    edited = f"{old}/model_files/tokenizer.json"
    learn = Learner.learn

    def edit_and_learn(*arguments):
        mine.update(plant(folder, {edited: (folder / edited).read_bytes().swapcase()}))
        (folder / "model" / "tokenizer.json").write_text("edited while it ran")
        return learn(*arguments)

    monkeypatch.setattr(Learner, "learn", edit_and_learn)
    megatron_grpo.train(replayed(train={"steps": 2}, **sections))
    assert {name: (folder / name).read_bytes() for name in mine} == mine
    assert (folder / "model" / "link").is_symlink()
    assert durable.file_names(folder / old) == ["model_files/tokenizer.json", "tensors/notes"]
    assert [path.read_text() for path in folder.glob("superseded/*/model/*")] == ["edited while it ran"]
    assert "steps: 2" in (folder / "config.resolved.yaml").read_text()
    assert oracle.worst_error(Run(replayed()).weights, first)[0] > 0


def test_a_resume_moves_no_file_of_a_users_that_is_named_as_a_steps(live, prompts, folder):
    config = live(data={"eval": prompts}, train={"steps": 1})
    megatron_grpo.train(config)
    like_ours = (folder / "evaluations/eval/step-000001.jsonl").read_bytes().replace(b'{"step": 1', b'{"step": 2')
    names = ["evaluations/eval/step-000002.jsonl", "rollouts/step-000009.jsonl", "profiles/step-000002-rank-0.json.gz"]
    mine = plant(folder, dict.fromkeys([*names, "evaluations/mine/.step-000002.jsonl.partial"], b'{"step": 2}\n'))
    mine |= plant(folder, {"evaluations/mine/step-000002.jsonl": like_ours})
    with pytest.raises(InputError, match=r"eval/step-000002\.jsonl is not this run's, and the run would write there"):
        megatron_grpo.train(merged(config, {"train": {"steps": 2}}))
    late = {"evaluations/eval/step-000003.jsonl": b"made while it trains"}
    megatron_grpo.train(merged(config, {"train": {"steps": 3}}), callbacks=[lambda _: plant(folder, late)])
    assert {name: (folder / name).read_bytes() for name in mine} == mine
    assert [path.read_bytes() for path in folder.glob("superseded/*/evaluations/*/*")] == list(late.values())


def test_an_extension_is_refused_if_it_would_replace_a_users_edit_or_weights_that_have_no_checkpoint(replayed, folder):
    megatron_grpo.train(replayed(train={"steps": 1}))
    megatron_grpo.train(replayed(train={"steps": 2}, checkpoint={"every": None}))
    for _ in range(2):
        before = contents(folder)
        with pytest.raises(InputError, match="weights of step 2, but the newest checkpoint is of step 1"):
            megatron_grpo.train(replayed())
        assert contents(folder) == before
        (folder / "run.json").unlink(missing_ok=True)
    (folder / "model").rename(folder / "kept")
    megatron_grpo.train(replayed(train={"steps": 1}))
    ours, later = contents(folder / "model"), (folder / "kept" / "model.safetensors").read_bytes()
    for name, content in {
        "config.json": b"{}",
        "model.safetensors": later,
        "model.safetensors.index.json": b"",
    }.items():
        plant(folder / "model", {name: content})
        before = contents(folder)
        with pytest.raises(InputError, match=f"{name} is not as this run wrote it"):
            megatron_grpo.train(replayed())
        assert contents(folder) == before
        plant(folder / "model", ours)


def test_falling_back_from_a_damaged_checkpoint_keeps_the_later_model_and_the_earlier_damage(replayed, folder):
    config = replayed(train={"steps": 2}, checkpoint={"every": 1})
    megatron_grpo.train(config)
    model = contents(folder / "model")
    (folder / "model" / "model.safetensors").unlink()
    megatron_grpo.train(config)  # it trains no step, and writes the model again
    assert contents(folder / "model") == model
    plant(folder / "checkpoints", {"step-000002/ahead.jsonl": b"new", "damaged-step-000002/ahead.jsonl": b"old"})
    megatron_grpo.train(replayed(train={"steps": 3}, checkpoint={"every": None}))
    assert contents(folder / "superseded" / "1" / "model") == model
    assert {path.read_bytes() for path in folder.glob("checkpoints/damaged-*/ahead.jsonl")} == {b"new", b"old"}


def test_a_run_of_version_0_1_is_extended_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    run = Path("run")
    shutil.copytree("model", run / "model")
    plant(run, {"model/README.md": b"a card", "model/generation_config.json": b'{"top_k": 5}'})
    earlier = contents(run / "model")
    megatron_grpo.train("config.yaml")
    assert (run / "model" / "README.md").read_bytes() == earlier.pop("README.md")
    assert contents(next(run.glob("superseded/*/model"))) == earlier
    expected = load_file("expected/model/model.safetensors")
    assert oracle.worst_error(load_file(run / "model" / "model.safetensors"), expected)[0] < 1e-6


def test_export_and_report_replace_nothing_of_a_users(tmp_path, capsys):
    run = str(FIXTURES / "format-1" / "run")
    mine = plant(tmp_path, {".out.partial/a": b"mine", "report.html": b"<title>mine</title>"})
    assert main(["export", run, str(tmp_path / "out")]) == 0
    assert main(["report", run, "-o", str(tmp_path)]) == 2
    assert "report.html exists and is not a report" in capsys.readouterr().err
    assert {name: (tmp_path / name).read_bytes() for name in mine} == mine
    assert [main(["report", run, "-o", str(tmp_path / "ours.html")]) for _ in range(2)] == [0, 0]


def _no_room(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("metrics.jsonl", lambda run: run.append("metrics.jsonl", {"step": 1})),
        ("rollouts/step-000001.jsonl", lambda run: durable.write_bytes(run.rollouts_file(1), [b"{}\n"])),
        ("run.json", lambda run: run.write_status("running", 0)),
    ],
)
def test_a_full_disk_is_reported_with_the_path(tmp_path, monkeypatch, name, write):
    (tmp_path / "rollouts").mkdir()
    monkeypatch.setattr(os, "fsync", _no_room)
    with pytest.raises(RunError, match=f"cannot write {tmp_path / name}: .*No space left"):
        write(RunFolder(tmp_path))
    assert not list(tmp_path.rglob("*.partial"))


def test_a_model_that_does_not_fit_on_the_disk_is_named_and_leaves_no_part(replayed, folder, monkeypatch, capsys):
    monkeypatch.setattr(tensor_files, "save_file", _no_room)
    with pytest.raises(RunError, match=f"cannot write {folder / 'model'}: .*No space left"):
        megatron_grpo.train(replayed(train={"steps": 1}))
    assert main(["export", str(folder), str(folder / "out")]) == 1
    assert f"cannot write {folder / 'out'}: " in capsys.readouterr().err
    assert not [*folder.glob("*model*"), *folder.glob("*out"), *folder.glob(".out*")]


def test_verify_names_its_temporary_folder_on_a_full_disk(replayed, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tensor_files, "save_file", _no_room)
    (config := tmp_path / "verify.yaml").write_text(json.dumps(replayed()))
    assert main(["verify", str(config)]) == 1
    assert re.search("cannot write .*/megatron-grpo-verify-.*No space left", capsys.readouterr().err)


def test_tensorboard_names_its_file_on_a_full_disk(replayed, folder):
    pytest.importorskip("tensorboard")
    (logger,) = open_loggers(parse_config(replayed(logging={"tensorboard": True})))
    (events,) = (folder / "tensorboard").iterdir()
    events.unlink()
    events.symlink_to("/dev/full")
    with pytest.raises(RunError, match=f"cannot write {events}: .*No space left"):
        logger.log(1, {"reward": 0.5})
