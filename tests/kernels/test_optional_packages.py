"""What a user is told about a Transformer Engine or an apex that cannot be used."""

import sys

import pytest

from megatron_grpo.kernels import fused_linear_policy_loss, nvidia
from megatron_grpo.kernels.choice import KernelsUnavailable
from tests.support.head import inputs
from tests.support.recorded import merged, replay_config, skewed_records, write_jsonl
from tests.support.runs import start

APEX = {"apex/__init__.py": "", "apex/optimizers/__init__.py": ""}
TE = {"transformer_engine/__init__.py": "", "transformer_engine/pytorch.py": ""}


@pytest.mark.parametrize(
    ("package", "files", "problem"),
    [
        ("apex", {"apex/notes.txt": ""}, "is not installed"),
        ("apex", {"apex/__init__.py": ""}, "unrelated package"),
        ("apex", APEX, "No module named 'amp_C'"),
        ("apex", APEX | {"amp_C.py": ""}, "needs a CUDA device"),
        (
            "transformer_engine",
            TE | {"transformer_engine/pytorch.py": "raise OSError('libcudnn')"},
            "OSError: libcudnn",
        ),
        ("transformer_engine", TE, "needs a CUDA device"),
    ],
)
def test_each_way_to_be_unusable_is_named(monkeypatch, tmp_path, package, files, problem):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for name in (package, *nvidia.PACKAGES[package]):
        monkeypatch.setitem(sys.modules, name, None)  # so that the end of the test removes what it imports
        del sys.modules[name]
    assert problem in nvidia.status.__wrapped__(package).problem


def test_asking_for_its_cross_entropy_without_it():
    with pytest.raises(KernelsUnavailable, match=r"train.kernels is transformer_engine, which .*megatron-grpo\[te\]"):
        fused_linear_policy_loss(*inputs(3, 4, 11), kernels="transformer_engine")


def test_asking_for_its_layers_without_it(tiny_model, tmp_path):
    config = replay_config(tiny_model(), write_jsonl(tmp_path / "rollouts.jsonl", skewed_records()), tmp_path / "run")
    outcome = start(merged(config, {"model": {"layers": "transformer_engine"}})).wait()
    assert outcome.codes != [0]
    assert "model.layers is transformer_engine, which" in outcome.output
    assert "megatron-grpo[te]" in outcome.output


# Torch looks for these two operators once it has imported the package.
