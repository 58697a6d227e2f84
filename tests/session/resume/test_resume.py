"""A run that is stopped, killed or moved ends where an unbroken one does."""

import collections
import json
import os
import pickle
import random
import resource
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import BytesStorageMetadata

import megatron_grpo
from megatron_grpo.backend.state import State
from megatron_grpo.checkpoint import durable, store
from megatron_grpo.checkpoint.manifest import measure, read_manifest
from megatron_grpo.checkpoint.reader import SafeReader
from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError
from tests.support import FIXTURES, oracle
from tests.support.recorded import merged, read_jsonl, replay_config, skewed_records, write_jsonl
from tests.support.runs import Run, start, train, wait_for
from tests.support.sweep import swept_after
from tests.support.tiny import save_tiny_model

KL = {"kl_coef": 0.1}
ONE_STEP_A_LAUNCH = {"train": {"time_budget": 1e-3}}


@pytest.mark.parametrize(
    "sections",
    swept_after(
        1,
        [
            {"optimizer": {"schedule": "cosine", "warmup_steps": 2}},
            {
                "model": {"dtype": "bfloat16"},
                "parallel": {"data": 2, "overlap_grad_reduce": True, "overlap_param_gather": True},
            },
            {"model": {"dtype": "bfloat16"}, "optimizer": {"name": "sgd", "lr": 0.05}, "parallel": {"data": 2}},
            {
                "rollout": {"lag": 1, "max_refills": 2},
                "rewards": [{"function": "tests.support.custom:varied_unless_flat"}],
            },
        ],
    ),
    ids=["schedule", "bfloat16-overlapped", "sgd", "lag-and-refills"],
)
def test_stopping_after_each_step_changes_nothing(live, sections):
    """The prompts keep their order across epochs, and the KL reference stays the first model."""
    sections = merged(sections, {"algorithm": KL, "train": {"steps": 4}})
    for step in (1, 2, 3):
        run = train(merged(live(**sections), ONE_STEP_A_LAUNCH))
        assert run.status == {"state": "stopped", "step": step, "reason": "time budget"}
    train(live(**sections)).assert_identical(train(live("unbroken", **sections)))
    assert run.checkpoints == ["step-000003", "step-000004"]
    assert run.column("kl")[-1] > 1e-4


def test_a_finished_run_says_so_and_can_be_extended(live):
    train(live(train={"steps": 2}))
    again = train(live(train={"steps": 2}))
    assert "already finished" in again.output
    longer = train(live())
    assert "train.steps: 2 -> 3" in longer.output
    longer.assert_identical(train(live("unbroken")))


@pytest.mark.parametrize(("every", "lag"), [(1, 0), (None, 1)])
def test_a_run_shortened_to_its_checkpoint_ends_with_one_evaluation(live, prompts, every, lag):
    sections = {"data": {"eval": prompts}, "eval": {"every": every}, "rollout": {"lag": lag}}
    train(merged(live(**sections), ONE_STEP_A_LAUNCH))
    run = train(live(**sections, train={"steps": 1}, parallel={"data": 2}))
    assert run.status["state"] == "finished"
    assert [result["step"] for result in read_jsonl(run.folder / "eval.jsonl")] == [0, 1]


@pytest.mark.parametrize(
    ("family", "first", "second"),
    swept_after(
        1,
        [
            ("qwen3", {"tensor": 2}, {"pipeline": 2, "data": 2}),
            ("qwen2", {"data": 3}, {"tensor": 4}),
            ("llama", {"pipeline": 2, "virtual_pipeline": 2}, {"context": 2, "tensor": 2, "sequence": True}),
            ("qwen3_moe", {"expert": 2}, {}),
            ("qwen3_moe", {}, {"expert": 2, "tensor": 2, "sequence": True}),
        ],
    ),
)
def test_a_run_resumes_at_another_layout(tiny_model, tmp_path, family, first, second):
    path = write_jsonl(tmp_path / "rollouts.jsonl", [r for step in range(1, 5) for r in skewed_records(step)])

    def run(name, steps, parallel):
        sections = {"train": {"steps": steps}, "optimizer": {"lr": 3e-3, "eps": 1e-4}, "checkpoint": {"every": 50}}
        return train(
            replay_config(tiny_model(family), path, tmp_path / name, parallel=parallel, algorithm=KL, **sections)
        )

    run("moved", 2, first)
    moved, unbroken = run("moved", 4, second), run("unbroken", 4, {})
    assert "changed since the checkpoint: layout" in moved.output
    assert moved.column("grad_norm") == pytest.approx(unbroken.column("grad_norm"), rel=1e-4)
    assert oracle.worst_error(moved.weights, unbroken.weights)[0] < 1e-5


def test_changed_settings_are_applied_and_no_prompt_is_lost(live):
    train(merged(live(rollout={"lag": 1}), ONE_STEP_A_LAUNCH))  # holds step 2's four groups
    run = train(live(rollout={"prompts_per_step": 3}, optimizer={"lr": 0.5, "name": "sgd"}, parallel={"data": 2}))
    assert "optimizer.lr: 0.003 -> 0.5" in run.output
    assert run.column("lr") == [3e-3, 0.5, 0.5]
    assert run.rows_drawn == train(live("unbroken")).rows_drawn[:10]
    assert train(live(train={"steps": 4})).column("step") == [1, 2, 3, 4]  # and back to Adam


@pytest.mark.slow
@pytest.mark.parametrize("lag", swept_after(1, [1, 0]))
def test_twenty_kills_change_nothing(live, lag):
    sections = {"algorithm": KL, "train": {"steps": 45}, "checkpoint": {"every": 1, "keep": 1}, "rollout": {"lag": lag}}
    config, draw = live(**sections), random.Random(lag)
    run, saving = Run(config), 0
    for _ in range(20):
        logged, job = run.steps_logged, start(config)
        wait_for(lambda: run.steps_logged > logged or not job.processes[0].is_alive())  # noqa: B023
        if draw.random() < 0.5:
            time.sleep(draw.uniform(0, 0.2))
        else:
            wait_for(lambda: list(run.folder.glob("checkpoints/.step-*")) or not job.processes[0].is_alive())  # noqa: B023
        job.kill()
        assert job.wait().codes == [-signal.SIGKILL]
        saving += bool(list(run.folder.glob("checkpoints/.step-*")))
    assert saving >= 3
    train(config).assert_identical(train(live("unbroken", **merged(sections, {"checkpoint": {"every": None}}))))
    assert run.checkpoints == ["step-000045"]


SAVE_PHASES = {
    "before the tensors": (State, "write"),
    "before the checksums": (store, "measure"),
    "before it is published": (durable, "publish_folder"),
    "before the old one goes": (durable, "remove_folder"),
    "while the old one goes": (shutil, "rmtree"),
}


def _die_in(phase):
    module, name = SAVE_PHASES[phase]
    real = getattr(module, name)

    def die(*args, **kwargs):
        if module is shutil and not (str(args[0]).endswith(".removed") and Path(args[0]).exists()):
            return real(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(module, name, die)


def test_a_kill_in_each_phase_of_a_save_leaves_a_checkpoint(live):
    checkpoint = {"every": 1, "keep": 1}
    unbroken = train(live("unbroken"))
    first = train(live("first", checkpoint=checkpoint, train={"steps": 1}))
    for phase in SAVE_PHASES:
        config = live(phase, checkpoint=checkpoint)
        shutil.copytree(first.folder, config["output_dir"])
        assert start(config, partial(_die_in, phase)).wait().codes == [-signal.SIGKILL]
        resumed = train(config)
        assert "resuming from" in resumed.output
        resumed.assert_identical(unbroken)


def _flip_a_bit(folder):
    path = next((folder / "tensors").glob("*.distcp"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def _edit_the_manifest(folder):
    path = folder / "checkpoint.json"
    path.write_text(path.read_text().replace('"next_draw": 8', '"next_draw": 9'))


@pytest.mark.parametrize(
    "damage",
    swept_after(
        1,
        [
            _flip_a_bit,
            _edit_the_manifest,
            lambda folder: (folder / "tensors" / ".metadata").unlink(),
            lambda folder: (folder / "checkpoint.json").write_text("{"),
        ],
    ),
)
def test_a_damaged_checkpoint_falls_back_to_the_last_whole_one(live, damage):
    sections = {"checkpoint": {"every": 1}}
    folder = train(live(train={"steps": 2}, **sections)).folder
    damage(folder / "checkpoints" / "step-000002")
    run = train(live(**sections))
    assert "step-000002 is damaged" in run.output
    assert run.checkpoints == ["damaged-step-000002", "step-000002", "step-000003"]
    run.assert_identical(train(live("unbroken")))


def test_a_run_with_only_damaged_checkpoints_does_not_start_over(live):
    run = train(live(train={"steps": 2}))
    _flip_a_bit(run.folder / "checkpoints" / "step-000002")
    with pytest.raises(InputError, match=r"is damaged: tensors/.*There is no whole one"):
        megatron_grpo.train(live())
    assert run.column("step") == [1, 2]


def _limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))


def test_a_save_that_runs_out_of_room_says_so_and_keeps_the_last(live):
    sections = {"checkpoint": {"every": 1, "keep": 1}, "parallel": {"data": 2}}
    run = train(live(train={"steps": 1}, **sections))
    outcome = start(live(**sections), _limit_file_size).wait()
    assert outcome.codes == [1, 1]
    assert outcome.output.count("cannot save") == 1
    assert "Traceback" not in outcome.output
    assert run.checkpoints == ["step-000001"]
    assert train(live(**sections)).column("step") == [1, 2, 3]


def test_a_changed_model_or_data_file_is_refused_but_a_moved_one_is_not(live, prompts, tmp_path):
    config = live(train={"steps": 1})
    train(config)
    other = save_tiny_model(tmp_path / "other", "qwen3", seed=1)
    with pytest.raises(InputError, match=r"the weights at model.path changed"):
        megatron_grpo.train(live(model={"path": str(other)}))
    (tmp_path / "edited.jsonl").write_text(Path(prompts).read_text().replace("row 9", "row 19"))
    with pytest.raises(InputError, match=r"the training prompts \(data.train or .*\) changed"):
        megatron_grpo.train(live(data={"train": str(tmp_path / "edited.jsonl")}))
    moved = {"model": {"path": str(shutil.copytree(config["model"]["path"], tmp_path / "moved"))}}
    assert train(live(data={"train": str(shutil.copy(prompts, tmp_path))}, **moved)).column("step") == [1, 2, 3]


def test_without_checkpoints_nothing_is_overwritten(live):
    sections = {"checkpoint": {"every": None}}
    run = train(merged(live(**sections), ONE_STEP_A_LAUNCH))
    first_attempt = (run.folder / "metrics.jsonl").read_text()
    assert train(live(**sections)).column("step") == [1, 2, 3]
    assert (run.folder / "superseded" / "1" / "metrics.jsonl").read_text() == first_attempt
    assert not (run.folder / "checkpoints").exists()
    with pytest.raises(InputError, match="has no checkpoint to continue from"):
        megatron_grpo.train(live(train={"steps": 4}, **sections))


def test_someone_elses_folder_is_left_alone(live):
    (Path(live()["output_dir"]) / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="not a run's folder, yet it holds model"):
        megatron_grpo.train(live())


def test_a_folder_that_was_rearranged_by_hand_loses_nothing(live, tmp_path):
    sections = {"checkpoint": {"keep": 1}}
    run = train(live(train={"steps": 1}, **sections))
    checkpoint = run.folder / "checkpoints" / "step-000001"
    for folder in (run.folder, checkpoint):
        with pytest.raises(InputError, match="is a run or a checkpoint, not a model"):
            megatron_grpo.train(live("next", model={"path": str(folder)}))
    (run.folder / "run.json").write_text('{"state": "finished"}')
    with pytest.raises(InputError, match=r"run.json is damaged .*; remove it"):
        megatron_grpo.train(live(**sections))
    (run.folder / "run.json").unlink()
    renamed = checkpoint.rename(checkpoint.with_name("step-100"))
    with pytest.raises(InputError, match="step-100 holds step 1; name it step-000001"):
        megatron_grpo.train(live(**sections))
    checkpoint.symlink_to(renamed.rename(tmp_path / "archived"))
    (run.folder / "model").symlink_to((run.folder / "model").rename(tmp_path / "published"))
    assert train(live(**sections)).column("step") == [1, 2, 3]
    assert run.checkpoints == ["step-000003"]
    assert (tmp_path / "archived" / "checkpoint.json").exists()
    assert oracle.worst_error(run.weights, load_file(tmp_path / "published" / "model.safetensors"))[0] > 0


def test_an_index_that_names_other_code_is_not_loaded(live, tmp_path, capsys):
    folder = train(live(train={"steps": 1})).folder / "checkpoints" / "step-000001"
    (folder / "tensors" / ".metadata").write_bytes(pickle.dumps(collections.Counter()))
    manifest = read_manifest(folder)
    manifest.files["tensors/.metadata"] = measure(folder / "tensors" / ".metadata")
    (folder / "checkpoint.json").write_text(manifest.to_json())
    with pytest.raises(InputError, match=r"names collections.Counter"):
        megatron_grpo.train(live())
    assert main(["export", str(folder), str(tmp_path / "exported")]) == 2
    assert "names collections.Counter" in capsys.readouterr().err


def test_only_tensors_are_read_from_a_checkpoint(live):
    folder = train(live(train={"steps": 1})).folder / "checkpoints" / "step-000001" / "tensors"
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.state_dict_metadata["weights.model.norm.weight"] = BytesStorageMetadata()
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    entries = SafeReader(folder).read_metadata().state_dict_metadata
    assert "exp_avg.model.norm.weight" in entries
    assert "weights.model.norm.weight" not in entries


def test_format_1_still_resumes(tmp_path, monkeypatch):
    """Saved at TP=2 after step 2, with lag 1 and KL. `expected` is from the unbroken run."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    Path("exported").mkdir()
    before = Path("exported").stat()
    assert main(["export", "run", "exported"]) == 0
    assert os.path.samestat(before, Path("exported").stat())  # it may be a mount point
    megatron_grpo.train("config.yaml")
    run, expected = Run({"output_dir": "run"}), Run({"output_dir": "expected"})
    assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-5)
    assert oracle.worst_error(run.weights, expected.weights)[0] < 1e-6
    assert 1e-3 < oracle.worst_error(load_file("exported/model.safetensors"), expected.weights)[0] < 0.1


def test_a_newer_format_is_refused_and_kept(live):
    run = train(live(train={"steps": 1}))
    path = run.folder / "checkpoints" / "step-000001" / "checkpoint.json"
    path.write_text(json.dumps({"format": 3}))
    with pytest.raises(InputError, match="has format 3"):
        megatron_grpo.train(live())
    assert run.checkpoints == ["step-000001"]


@pytest.mark.parametrize(
    ("family", "dtype", "parallel"),
    [("qwen2", "float32", {"tensor": 2, "data": 2}), ("qwen3_moe", "bfloat16", {"expert": 2})],
)
def test_export_gives_the_runs_own_model_in_shards(live, tmp_path, family, dtype, parallel):
    run = train(live("run", family, model={"dtype": dtype}, parallel=parallel))
    assert main(["export", str(run.folder), str(tmp_path / "out"), "--shard-mib", "0.03"]) == 0
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 2
    exported = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert exported.keys() == run.weights.keys()
    assert all(torch.equal(exported[name], tensor) for name, tensor in run.weights.items())
    assert oracle.worst_error(oracle.hub_tensors(oracle.load(tmp_path / "out")), exported)[0] == 0
    assert main(["export", str(run.folder), str(tmp_path / "out")]) == 2
