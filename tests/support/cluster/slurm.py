"""Real SLURM with two nodes, inside a namespace."""

import os
import re
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.cluster.namespace import namespace, wait_for

_ENDS = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")


class Job:
    def __init__(self, machine, number):
        self._machine, self.id = machine, number
        self.log_path = None

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self._machine.run("scontrol", "show", "job", self.id).stdout)[1]

    def log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""

    def wait_for(self, condition):
        """Fails at once if the job ends first."""
        wait_for(lambda: condition() or self.field("JobState") in _ENDS, self.log)
        assert condition(), self.log()

    def update(self, *settings):
        self._machine.run("scontrol", "update", f"JobId={self.id}", *settings)

    def cancel(self, *options):
        self._machine.run("scancel", *options, self.id)

    def warn(self):
        """The signal of a time-limit warning, without waiting for SLURM's next look at the clock."""
        self.cancel("--batch", "--signal=USR1")

    def outcome(self):
        """Wait for the end of this attempt. A requeued job is PENDING, as SLURM holds it for two minutes."""

        def settled():
            state = self.field("JobState")
            return state if state in _ENDS or (state == "PENDING" and self.field("Reason") == "BeginTime") else None

        return wait_for(settled, self.log)

    def restart(self):
        # SLURM's hold lets the nodes finish with the last attempt. One that starts at once can fail before it runs.
        time.sleep(5)
        self.update("StartTime=now")
        wait_for(lambda: self.field("JobState") != "PENDING", self.log)


class Slurm:
    def __init__(self, machine):
        self.machine = machine

    def submit(self, config, output_dir, *overrides):
        number = self.machine.run(sys.executable, "-m", "megatron_grpo", "submit", config, *overrides).stdout.strip()
        job = Job(self.machine, number)
        job.log_path = output_dir / "slurm" / f"{number}.log"
        return job

    def sbatch(self, log, *arguments, **environment):
        answer = self.machine.run("sbatch", "--parsable", f"--output={log}", *arguments, **environment)
        job = Job(self.machine, answer.stdout.strip())
        job.log_path = Path(log)
        return job

    def preempt(self):
        return self.sbatch("/dev/null", "--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")

    def clear(self):
        self.machine.run("scancel", "--me")
        wait_for(lambda: not self.machine.run("squeue", "--noheader").stdout)


@contextmanager
def two_nodes():
    for program in ("munged", "slurmctld", "slurmd", "sbatch"):
        assert shutil.which(program), f"{program} is missing; run scripts/install_cluster_tools.sh"
    # Not pytest's folder: the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, namespace() as machine:
        folder = Path(name)
        (folder / "slurm.conf").write_text(Path(__file__).with_name("slurm.conf").read_text().replace("@FOLDER@", name))
        for index in range(4):
            (folder / f"gpu{index}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        machine.environment["SLURM_CONF"] = str(folder / "slurm.conf")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        machine.start(
            folder / "munged.log", "munged", "--foreground", "--force", f"--socket={name}/munge.socket", *files
        )

        def logs():
            return "\n".join(path.read_text() for path in folder.glob("*.log"))

        wait_for((folder / "munge.socket").exists, logs)
        machine.start(folder / "slurmctld.log", "slurmctld", "-D")
        for node in ("n1", "n2"):
            machine.start(folder / f"{node}.log", "slurmd", "-D", "-N", node)
        states = ("sinfo", "--noheader", "--Node", "--partition=main", "--format=%t")
        wait_for(lambda: machine.run(*states, check=False).stdout.split() == ["idle", "idle"], logs)
        yield Slurm(machine)
