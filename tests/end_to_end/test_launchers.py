"""The real command line, in new processes."""

import os
import pty
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.runs import Run, is_gone, train, wait_for, write_config
from tests.support.sweep import swept_after

COMMAND = [sys.executable, "-m", "megatron_grpo", "train"]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--standalone",
    "--local-addr=127.0.0.1",
]


@contextmanager
def running(config):
    process = subprocess.Popen(
        [*COMMAND, write_config(config)], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    with process:
        try:
            wait_for(lambda: Run(config).steps_logged or process.poll() is not None)
            yield process
        finally:
            process.kill()


def test_torchrun_takes_dp_from_the_world_size(live):
    config = live()
    result = subprocess.run(
        [*TORCHRUN, *COMMAND[1:], write_config(config), "train.steps=2"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "DP 2" in result.stderr
    assert Run(config).column("grad_norm") == pytest.approx(train(live("one")).column("grad_norm")[:2], rel=1e-4)


def test_torchrun_reports_a_config_mistake_once(live):
    result = subprocess.run(
        [*TORCHRUN, *COMMAND[1:], write_config(live()), "train.stesp=2"], capture_output=True, text=True
    )
    assert result.returncode != 0
    assert result.stderr.lower().count("did you mean") == 1


@pytest.mark.sweep
def test_a_script_may_train_twice_under_torchrun(live, tmp_path):
    configs = [live(name, train={"steps": 1}, parallel={key: 2}) for name, key in (("a", "tensor"), ("b", "pipeline"))]
    (tmp_path / "script.py").write_text(
        f"import megatron_grpo\nfor config in {configs}:\n    megatron_grpo.train(config)"
    )
    result = subprocess.run([*TORCHRUN, str(tmp_path / "script.py")], env=os.environ | {"PYTHONPATH": os.getcwd()})
    assert result.returncode == 0
    assert Run(configs[0]).column("loss") == pytest.approx(Run(configs[1]).column("loss"), abs=1e-6)


@pytest.mark.parametrize("parallel", swept_after(1, [{}, {"tensor": 2}]))
def test_ctrl_c_saves_and_exits_0(live, parallel):
    config = live(train={"steps": 100_000}, parallel=parallel)
    with running(config) as process:
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait(200) == 0
        assert "Traceback" not in process.stderr.read()
    run = Run(config)
    assert run.status == {"state": "stopped", "step": run.steps_logged, "reason": "SIGINT"}
    assert set(run.column("reward_failures")) == {0}


def test_ranks_and_reward_workers_die_with_a_killed_launcher(live):
    with running(live(train={"steps": 100_000}, parallel={"data": 2})) as process:
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) >= 4
        process.kill()
        wait_for(lambda: all(map(is_gone, children)))


def test_the_launcher_passes_on_one_message_and_its_exit_code(live):
    result = subprocess.run([*COMMAND, write_config(live()), "parallel.tensor=3"], capture_output=True, text=True)
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: parallel.tensor=3 does not fit")
    assert not Run(live()).folder.exists()


def test_a_terminal_gets_a_progress_bar(live):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    process = subprocess.Popen([*COMMAND, write_config(live())], stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # the end of a terminal's output
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0
    assert b"100%|" in shown
    assert b"3/3" in shown
