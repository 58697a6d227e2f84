"""The real trainer under real SLURM."""

import shlex
import shutil
import sys

import pytest

from tests.support.cluster.namespace import wait_for
from tests.support.cluster.runs import STEPS

pytestmark = pytest.mark.cluster


def test_a_job_outlives_a_warning_and_a_preemption_and_equals_an_unbroken_run(slurm, run, one_node_results):
    run.hold(step=2)
    job = slurm.submit(run.config, run.output_dir, "slurm.time=12:00:00", "slurm.warning=3600")
    run.config.write_text("an edit after submitting must not reach the job")
    assert job.field("TimeLimit") == "12:00:00"
    job.wait_for(run.is_held)
    job.update("TimeLimit=30")  # inside the warning's hour, so SLURM itself sends the signal
    job.wait_for((run.output_dir / "STOP").exists)
    run.release()
    assert job.outcome() == "PENDING", job.log()
    assert run.status() == {"state": "stopped", "step": 2, "reason": "stop file"}

    run.hold(step=3)
    job.update("TimeLimit=12:00:00")
    job.restart()
    job.wait_for(run.is_held)
    urgent = slurm.preempt()
    assert job.outcome() == "PENDING", job.log()
    assert "4 group(s) did not finish within 10 s" in job.log()
    assert run.status() == {"state": "stopped", "step": 2, "reason": "SIGTERM"}
    run.release()
    wait_for(lambda: urgent.field("JobState") == "COMPLETED")

    job.restart()
    assert job.outcome() == "COMPLETED", job.log()
    assert job.field("Restarts") == "2"
    assert (run.status()["state"], run.status()["step"]) == ("finished", STEPS)
    assert run.results() == one_node_results
    assert not (run.output_dir / "superseded" / "1" / "metrics.jsonl").exists()  # no step was trained twice


def test_a_job_verifies_on_its_nodes_and_leaves_the_run_alone(slurm, run):
    run.output_dir.mkdir()
    (run.output_dir / "STOP").touch()
    job = slurm.submit(run.config, run.output_dir, "--verify", "parallel.pipeline=2")
    assert job.outcome() == "COMPLETED", job.log()
    assert "PP 2 × CP 1 × DP 1; torch.float32 on cpu; model full" in job.log()
    assert sorted(path.name for path in run.output_dir.iterdir()) == ["STOP", "slurm"]


def test_an_offline_job_trains_from_what_submit_fetched(slurm, run, tiny_model, one_node_results, monkeypatch):
    hub, log = run.folder / "hub", run.folder / "hub.log"
    shutil.copytree(tiny_model(), hub / "models" / "lab" / "tiny")
    (hub / "datasets" / "lab" / "sums").mkdir(parents=True)
    (run.folder / "prompts.jsonl").rename(hub / "datasets" / "lab" / "sums" / "train.jsonl")
    slurm.machine.start(log, sys.executable, "-m", "tests.support.cluster.hub", hub, 8080)
    wait_for(lambda: "ready" in log.read_text(), log.read_text)
    inherited = {name: value for name, value in slurm.machine.environment.items() if not name.startswith("HF_")}
    login_node = {"HF_ENDPOINT": "http://127.0.0.1:8080", "HF_HOME": str(run.folder / "cache")}
    monkeypatch.setattr(slurm.machine, "environment", inherited | login_node)
    another_home = shlex.join(["export", f"HF_HOME={run.folder / 'container'}"])
    names = ("model.path=lab/tiny", "data.train=hub:lab/sums", "slurm.offline=true", f"slurm.setup={another_home}")
    job = slurm.submit(run.config, run.output_dir, *names)
    requests = log.read_text()
    assert job.outcome() == "COMPLETED", job.log()
    assert log.read_text() == requests
    assert run.results() == one_node_results
