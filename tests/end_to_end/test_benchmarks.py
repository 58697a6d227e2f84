import json
import subprocess
import sys

import pytest
import torch

from benchmarks import head
from tests.support import ROOT


def test_the_head_benchmark_compares_equal_gradients_and_finds_our_memory_flat(tmp_path):
    shapes = ["--shape", "512x8x4096", "--shape", "2048x8x4096"]
    # Liger takes a while to compile, and is not what is tested here.
    program = "import sys; sys.modules['liger_kernel'] = None; from benchmarks.__main__ import main; main()"
    command = [sys.executable, "-c", program, "head", *shapes, "--rounds", "1", "--json", tmp_path / "out.json"]
    assert "| naive torch " in subprocess.check_output(command, cwd=ROOT, text=True)
    rows = json.loads((tmp_path / "out.json").read_text())["head"]
    assert max(row["error"] or 0 for row in rows) < 1e-5

    def growth(name):
        small, large = (row["extra MiB"] for row in rows if row["head"] == name)
        return large / small

    assert growth("ours") < 1.1
    assert growth("naive torch") > 3.5


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_weight_gradient_fails_the_head_benchmark(monkeypatch, factor):
    def wrong(problem, **options):
        hidden, weight = problem.plain(head.naive_loss)
        return hidden, weight * factor

    monkeypatch.setitem(sys.modules, "liger_kernel.chunked_loss", None)
    monkeypatch.setattr(head.Problem, "ours", wrong)
    with pytest.raises(SystemExit, match="ours, at 8x8x32: the gradients differ"):
        list(head.compare("8x8x32", "cpu", torch.float32, rounds=1))
