"""Checkpoints that are written while training goes on."""

import errno
import os
import shutil
import signal
import threading
import time
from functools import partial
from pathlib import Path

import pytest

import megatron_grpo
from megatron_grpo.backend.state import State
from megatron_grpo.checkpoint import staging, store
from megatron_grpo.learner.learner import Learner
from megatron_grpo.parallel import free_memory
from tests.support.recorded import merged
from tests.support.runs import Run, start, train, wait_for
from tests.support.sweep import swept_after

SAVE_AT_2 = {"checkpoint": {"every": 2}}


def _hold_the_save_for_a_step(output_dir, then=None):
    """Step 2's checkpoint is written only once step 3 has changed the weights. `then` runs at the end of step 3."""
    write, learn, trained = State.write, Learner.learn, threading.Event()

    def write_late(state, folder, *arguments):
        if "step-000002" in str(folder):
            assert trained.wait(100), "training waited for the save"
            time.sleep(0.5)
        write(state, folder, *arguments)

    def learn_and_tell(learner, step, groups):
        result = learn(learner, step, groups)
        if step == 3:
            trained.set()
            if then:
                then(Path(output_dir))
        return result

    State.write, Learner.learn = write_late, learn_and_tell


def held(config, then=None):
    return partial(_hold_the_save_for_a_step, config["output_dir"], then)


@pytest.mark.parametrize(
    ("family", "sections"),
    swept_after(
        1,
        [
            ("qwen3", {"rollout": {"lag": 1}}),
            ("qwen3_moe", {"model": {"dtype": "bfloat16"}, "parallel": {"pipeline": 2, "expert": 2}}),
        ],
    ),
)
def test_a_checkpoint_holds_its_own_step_though_training_went_on(live, family, sections):
    config = live("unbroken", family, **SAVE_AT_2, **sections)
    unbroken = train(config, held(config))
    assert unbroken.checkpoints == ["step-000002", "step-000003"]
    config = live("resumed", family, **SAVE_AT_2, **sections)
    shutil.copytree(unbroken.folder, config["output_dir"], ignore=shutil.ignore_patterns("step-000003", "run.json"))
    resumed = train(config)
    assert "resuming from" in resumed.output
    resumed.assert_identical(unbroken)


def _ask_to_stop(folder):
    (folder / "STOP").touch()


def test_a_stop_is_announced_only_when_every_save_is_on_disk(live):
    config = live(**SAVE_AT_2, train={"steps": 9}, parallel={"data": 2})
    run, job = Run(config), start(config, held(config, _ask_to_stop))
    wait_for(lambda: (run.steps_logged and run.status["state"] == "stopped") or not job.processes[0].is_alive())
    assert run.checkpoints == ["step-000002", "step-000003"]
    assert job.wait().codes == [0, 0]


def _fail_on_the_last_rank(folder):
    if os.environ["RANK"] == "1":
        raise ZeroDivisionError


def test_an_error_in_a_later_step_does_not_cost_the_checkpoint(live):
    config = live(**SAVE_AT_2, parallel={"data": 2})
    outcome = start(config, held(config, _fail_on_the_last_rank)).wait()
    assert outcome.codes == [1, 1]
    assert "rank 1 failed in train: ZeroDivisionError" in outcome.output
    assert Run(config).checkpoints == ["step-000002"]


def _kill_the_last_rank(folder):
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_that_is_killed_during_a_save_ends_the_job_and_the_older_checkpoint_stays(live):
    config = live(checkpoint={"every": 1, "keep": 1}, parallel={"data": 2})
    outcome = start(config, held(config, _kill_the_last_rank)).wait()
    assert outcome.codes == [1, -signal.SIGKILL]
    assert "error: rank 1 died or froze in train" in outcome.output
    assert [name for name in Run(config).checkpoints if not name.startswith(".")] == ["step-000001"]


def _press_ctrl_c_twice(folder):
    raise KeyboardInterrupt


def test_a_second_ctrl_c_abandons_the_save_and_leaves_no_thread(live, monkeypatch):
    config = live(**SAVE_AT_2)
    monkeypatch.setattr(State, "write", State.write)  # for it to put these back
    monkeypatch.setattr(Learner, "learn", Learner.learn)
    held(config, _press_ctrl_c_twice)()
    with pytest.raises(KeyboardInterrupt):
        megatron_grpo.train(config)
    assert Run(config).checkpoints == []
    assert "checkpoint" not in [thread.name for thread in threading.enumerate()]


def _lose_the_disk_on_the_last_rank():
    def measure(path):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    if os.environ["RANK"] == "1":
        store.measure = measure


def test_a_failed_write_ends_the_run_long_before_the_next_save(live):
    sections = {"parallel": {"data": 2}, "checkpoint": {"every": 30, "keep": 1}, "rollout": {"max_new_tokens": 2}}
    run = train(live(train={"steps": 1}, **sections))
    outcome = start(live(train={"steps": 100}, **sections), _lose_the_disk_on_the_last_rank).wait()
    assert outcome.codes == [1, 1]
    assert outcome.output.count("error:") == 1
    assert "step-000030: [Errno 5] Input/output error. Earlier checkpoints are untouched" in outcome.output
    assert 30 <= run.steps_logged < 60
    assert run.checkpoints == ["step-000001"]


@pytest.mark.parametrize(
    ("sections", "cgroup", "copies"),
    [
        ({}, None, 1),
        ({"checkpoint": {"background": False}}, None, 0),
        ({"checkpoint": {"every": 3}}, None, 0),
        ({}, ("0::/job/step", "job/memory.max"), 0),
        ({}, ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"), 0),
    ],
    ids=["reused", "foreground", "waited-for-at-once", "cgroup-2", "cgroup-1"],
)
def test_host_memory_is_taken_once_and_only_where_it_helps_and_fits(
    live, tmp_path, monkeypatch, caplog, sections, cgroup, copies
):
    sizes, host_buffers = [], staging.host_buffers

    def record(tensors):
        sizes.append(sum(tensor.nbytes for tensor in tensors))
        return host_buffers(tensors)

    monkeypatch.setattr(staging, "host_buffers", record)
    if cgroup:
        (tmp_path / "own").write_text(cgroup[0])
        (tmp_path / cgroup[1]).parent.mkdir(parents=True)
        (tmp_path / cgroup[1]).write_text("1000000\n")
        monkeypatch.setattr(free_memory, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    config = live(**merged({"checkpoint": {"every": 1, "keep": 1}}, sections))
    megatron_grpo.train(config)
    run = Run(config)
    assert run.checkpoints == ["step-000003"]
    assert sizes == [pytest.approx(12 * sum(weight.numel() for weight in run.weights.values()), rel=0.05)] * copies
    assert caplog.text.count("training will wait for each checkpoint") == bool(cgroup)
