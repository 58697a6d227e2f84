"""The batch scripts under real SLURM, with a stand-in for the trainer."""

import json
import shlex
import sys

import pytest

from megatron_grpo.config import load_config
from tests.support import ROOT
from tests.support.cluster.namespace import LAUNCH
from tests.support.cluster.runs import Run

pytestmark = pytest.mark.cluster


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path).write("unused/model", slurm={"gpus_per_node": 4})
    run.output_dir.mkdir()
    return run


@pytest.fixture
def python(run):
    python = run.folder / "stand in"
    stand_in = shlex.join([sys.executable, str(ROOT / "tests/support/cluster/stand_in.py")])
    python.write_text(f'#!/bin/sh\nexec {stand_in} "$@"\n')
    python.chmod(0o755)
    return python


@pytest.fixture
def start(slurm, run, python):
    def start(behaviour, *overrides, script="slurm.sbatch"):
        arguments = ("--nodes=2", "--gpus-per-node=4", LAUNCH / script, run.config, *overrides)
        return slurm.sbatch(run.folder / "job.log", *arguments, PYTHON=python, STAND_IN=behaviour)

    return start


def training(job, run):
    job.wait_for((run.output_dir / "training").exists)
    (run.output_dir / "training").unlink()
    return job


def assert_ends(job, state, message):
    assert job.outcome() == state, job.log()
    assert job.field("Restarts") == "0"
    assert message in job.log()


def calls(run, pattern):
    return [json.loads(path.read_text()) for path in sorted((run.output_dir / "slurm").glob(f"{pattern}.call"))]


def test_each_node_gets_one_torchrun_and_the_overrides_as_text(start, run):
    text = """a "b" 'c' $HOME `id` %j *\nd"""
    job = start("finish", f"data.system_prompt={text}", "train.timeout=9000.5")
    assert_ends(job, "COMPLETED", "the run is finished")
    assert load_config(run.output_dir / "slurm" / f"{job.id}.yaml").data.system_prompt == text
    first, second = calls(run, "torchrun-*")
    assert (first["node"], second["node"], first["gpus"]) == ("n1", "n2", "0,1,2,3")
    assert first["arguments"] == second["arguments"]
    assert {"--nnodes=2", "--nproc-per-node=4", "--master-addr=127.0.0.1", "--rdzv-conf=timeout=9001"} <= set(
        first["arguments"]
    )


def test_a_job_uses_no_more_gpus_than_its_config_asks_for(start, run):
    assert_ends(start("finish", "slurm.gpus_per_node=2"), "COMPLETED", "the run is finished")
    assert ["--nproc-per-node=2" in call["arguments"] for call in calls(run, "torchrun-*")] == [True, True]


def test_a_bad_config_fails_the_job_with_its_cause(start):
    assert_ends(start("train", "parallel.tensor=3"), "FAILED", "does not fit a world size of 8")


def test_scancel_stays_cancelled_even_after_a_warning(start, run):
    (run.output_dir / "hold").touch()
    job = training(start("train"), run)
    job.warn()
    job.wait_for((run.output_dir / "STOP").exists)
    job.cancel()
    (run.output_dir / "hold").unlink()
    assert_ends(job, "CANCELLED", "the time limit is near")
    assert "requeueing" not in job.log()


def test_sigterm_by_hand_saves_and_ends(start, run):
    job = training(start("train"), run)
    job.cancel("--signal=TERM")
    assert_ends(job, "COMPLETED", "not requeued: stopped by SIGTERM")


def test_the_users_stop_file_ends_the_job_even_if_a_warning_follows(start, run):
    (run.output_dir / "hold").touch()
    job = training(start("train"), run)
    (run.output_dir / "STOP").touch()
    job.warn()
    job.wait_for(lambda: "the time limit is near" in job.log())
    (run.output_dir / "hold").unlink()
    assert_ends(job, "COMPLETED", "not requeued: the stop file")


def test_a_stale_stop_file_is_ignored_and_a_failure_after_a_requeue_ends_the_job(start, run):
    (run.output_dir / "STOP").touch()
    job = training(start("train"), run)
    job.warn()
    assert job.outcome() == "PENDING", job.log()
    assert run.status() == {"state": "stopped", "step": 1, "reason": "stop file"}
    job.cancel()

    job = training(start("fail"), run)  # it finds the first job's "stopped", and is warned too
    job.warn()
    assert_ends(job, "FAILED", "not requeued: the run failed")


def test_an_attempt_that_trains_no_step_is_not_repeated(start, run):
    job = training(start("stall"), run)
    job.warn()
    assert_ends(job, "FAILED", "no step was trained")


def test_a_run_without_checkpoints_is_not_requeued(start, run):
    job = training(start("train", "checkpoint.every=null"), run)
    job.warn()
    assert_ends(job, "FAILED", "checkpoint.every is null")


def test_a_preempted_job_that_cannot_save_is_requeued(slurm, start, run):
    job = training(start("die"), run)
    slurm.preempt()
    assert job.outcome() == "PENDING", job.log()
    assert "requeueing: preempted" in job.log()


def test_servers_share_out_the_gpus_of_their_own_node(start, run):
    job = training(start("train", "vllm.tensor=2", script="slurm_vllm.sbatch"), run)
    job.wait_for(lambda: len(calls(run, "serve-*")) == 2)
    (trainer,), servers = calls(run, "torchrun-*"), calls(run, "serve-*")
    assert [call["node"] for call in (trainer, *servers)] == ["n1", "n2", "n2"]
    assert [server["gpus"] for server in servers] == ["0,1,2,3"] * 2

    def config_of(call, command):
        path, *overrides = call["arguments"][call["arguments"].index(command) + 1 :]
        return load_config(path, [override for override in overrides if not override.startswith("--")]).vllm

    assert {config_of(server, "serve").devices for server in servers} == {(0, 1), (2, 3)}
    ports = [word.removeprefix("--port=") for call in servers for word in call["arguments"] if "--port=" in word]
    assert sorted(config_of(trainer, "train").urls) == sorted(f"http://127.0.0.1:{port}" for port in ports)
    job.warn()
    assert job.outcome() == "PENDING", job.log()


@pytest.mark.parametrize("option", ["--gpus=8", "--gpus=4", "--gpus-per-task=4", "--gres=gpu:4"])
def test_each_step_gets_the_gpus_of_its_node_however_they_were_asked_for(slurm, run, python, option, monkeypatch):
    for name in ("SLURM_GPUS_PER_TASK", "SLURM_MEM_PER_CPU"):  # as in a shell inside another job
        monkeypatch.setitem(slurm.machine.environment, name, "1")
    servers = ("rollout.engine=vllm", "slurm.vllm_nodes=1", "vllm.tensor=4")
    job = slurm.submit(run.config, run.output_dir, *servers, f"slurm.python={python}", f"slurm.options=[{option}]")
    job.wait_for(lambda: len(calls(run, "*")) == 2)
    assert [(call["node"], call["gpus"]) for call in calls(run, "*")] == [("n2", "0,1,2,3"), ("n1", "0,1,2,3")]


def test_gpus_for_each_task_are_pooled_for_the_nodes_torchrun(slurm, run, python):
    resources = ("--nodes=2", "--gpus-per-node=4", "--ntasks-per-node=4", "--gpus-per-task=1")
    job = slurm.sbatch(
        run.folder / "job.log", *resources, LAUNCH / "slurm.sbatch", run.config, PYTHON=python, STAND_IN="finish"
    )
    assert_ends(job, "COMPLETED", "the run is finished")
    assert [call["gpus"] for call in calls(run, "*")] == ["0,1,2,3"] * 2


def test_the_interpreter_may_exist_only_inside_what_srun_starts(slurm, run, python):
    """As in a container. Here a task prolog prints a banner, and puts the interpreter on the steps' PATH."""
    (prolog := run.folder / "enter $(it)").write_text(
        f"#!/bin/sh\necho 'print Welcome'\necho 'export PATH={run.folder}:/usr/bin:/bin'\n"
    )
    prolog.chmod(0o755)
    settings = (f"slurm.srun_options=['--task-prolog={prolog}']", f"slurm.python=[env, STAND_IN=train, {python.name}]")
    job = training(slurm.submit(run.config, run.output_dir, *settings), run)
    job.warn()
    assert job.outcome() == "PENDING", job.log()
    assert "requeueing: out of time" in job.log()
    assert [{"--nnodes=2", "--nproc-per-node=4"} <= set(call["arguments"]) for call in calls(run, "*")] == [True] * 2


def test_a_server_that_cannot_start_fails_the_job(start, run):
    assert_ends(start("no-server", script="slurm_vllm.sbatch"), "FAILED", "a vLLM server has ended")
    assert any("no room for the model" in path.read_text() for path in (run.output_dir / "slurm").glob("*-vllm-*.log"))


def test_submit_passes_on_why_sbatch_refuses(slurm, run):
    command = (sys.executable, "-m", "megatron_grpo", "submit", run.config, "slurm.partition=nowhere")
    result = slurm.machine.run(*command, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "invalid partition" in result.stderr.lower()
