"""A checkpoint knows nothing of how experts are stacked or split, nor of where the optimizer's state lives."""

import shutil

import pytest

from megatron_grpo.backend import workarounds
from megatron_grpo.config import load_config
from tests.support import FIXTURES, oracle
from tests.support.runs import Run, train


def resume(*overrides):
    return train(load_config("config.yaml", overrides).model_dump(mode="json"))


@pytest.fixture
def unbroken(tmp_path, monkeypatch):
    """The stored run was saved after step 2 at TP 2 × EP 2, when each expert was a module of its own."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-experts", tmp_path / "copy"))
    return Run({"output_dir": "expected"})


@pytest.mark.parametrize(
    "overrides", [[], ["parallel={tensor: 2, sequence: true, expert: 2, expert_tensor: 1}", "optimizer.offload=true"]]
)
def test_a_stored_run_with_experts_resumes_with_its_moments(unbroken, overrides):
    run = resume(*overrides)
    assert "resuming from" in run.output
    assert run.column("grad_norm") == pytest.approx(unbroken.column("grad_norm"), rel=1e-5)
    assert oracle.worst_error(run.weights, unbroken.weights)[0] < 1e-6


def test_a_bfloat16_optimizer_moves_between_host_and_device_at_a_resume(unbroken):
    shared = "model.dtype=bfloat16", "parallel.expert=2"
    expected = resume("output_dir=whole", *shared)
    for steps, on_host in enumerate(("true", "false", "true"), 1):
        run = resume("output_dir=moved", *shared, f"train.steps={steps}", f"optimizer.offload={on_host}")
    assert oracle.worst_error(run.weights, expected.weights)[0] == 0


def _small_files():
    workarounds._SmallFilesWriter.file_bytes = 4000


def test_a_rank_writes_many_small_files_and_they_resume(unbroken):
    """A write holds a copy of one file's tensors at a time."""
    overrides = ["output_dir=small", "parallel.expert=2"]
    first = train(load_config("config.yaml", [*overrides, "train.steps=2"]).model_dump(mode="json"), _small_files)
    assert len(list(first.folder.glob("checkpoints/*/tensors/__1_*.distcp"))) > 3
    assert oracle.worst_error(resume(*overrides).weights, unbroken.weights)[0] < 1e-6
