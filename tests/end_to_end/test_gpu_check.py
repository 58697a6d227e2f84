"""The runner behind `make gpu-check`."""

import runpy
import subprocess
import sys
import time

import pytest

from tests.support import ROOT

SCRIPT = str(ROOT / "scripts" / "gpu_check.py")


def test_without_a_gpu_it_fails_and_says_why():
    result = subprocess.run([sys.executable, SCRIPT], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("gpu-check needs a CUDA GPU")


@pytest.mark.parametrize(
    ("statement", "seconds", "outcome"),
    [("pass", 60, "passed"), ("1 / 0", 60, "FAILED"), ("while True: pass", 0.2, "OUT OF TIME"), ("pass", 0, "NOT RUN")],
)
def test_each_end_of_a_stage_is_named(statement, seconds, outcome):
    assert runpy.run_path(SCRIPT)["run"](["timeit", "-n1", statement], seconds).startswith(outcome)


def test_stages_run_side_by_side_and_print_whole(tmp_path, capsys):
    """Each waits for the other's file."""

    def stage(own, other):
        wait = f"while not os.path.exists({str(tmp_path / other)!r}): pass"
        return [
            "timeit",
            "-n1",
            "-r1",
            "import os",
            f"open({str(tmp_path / own)!r}, 'w')",
            wait,
            f"print('from {own}')",
        ]

    stages = {"a": stage("a", "b"), "b": stage("b", "a")}
    results = runpy.run_path(SCRIPT)["run_stages"](stages, 2, time.monotonic() + 60)
    assert [result[:2] for result in results] == [("a", "passed"), ("b", "passed")]
    output = capsys.readouterr().out
    assert all(f"== {name}\nfrom {name}\n" in output for name in stages)
