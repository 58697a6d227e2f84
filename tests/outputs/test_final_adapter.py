"""What a run with LoRA leaves at its end: always the adapter, and the merged model where that is wanted."""

import errno
import os

import pytest
from safetensors.torch import load_file

import megatron_grpo
from megatron_grpo.cli.main import main
from megatron_grpo.config import parse_config
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.outputs import final_model
from tests.support import oracle
from tests.support.recorded import merged
from tests.support.runs import stored_tensors

LORA = {"lora": {"rank": 2}}


def test_a_quantized_run_leaves_only_its_adapter_unless_it_is_asked_for_the_model(replayed, tmp_path, caplog):
    def train(steps, **checkpoint):
        sections = {"model": {"quantize": "nf4"}, "train": {"steps": steps}, "checkpoint": checkpoint}
        return megatron_grpo.train(replayed(**merged(LORA, sections)))

    run = train(1)
    model = run.folder / "model"
    assert (run.finished, run.model_path, run.adapter_path) == (True, None, run.folder / "adapter")
    assert not model.exists()
    train(1)
    assert f"already finished; its adapter is in {run.adapter_path}" in caplog.text

    assert train(1, merged_model=True).model_path == model
    assert main(["export", str(run.folder), str(tmp_path / "exported")]) == 0
    first = stored_tensors(model)
    assert oracle.worst_error(first, stored_tensors(tmp_path / "exported"))[0] == 0

    train(2)  # beside its adapter, the model of step 1 would mislead
    assert not list(model.iterdir())
    (aside,) = run.folder.glob("superseded/*/model")
    assert oracle.worst_error(first, stored_tensors(aside))[0] == 0

    assert main(["export", str(run.folder), str(model)]) == 0
    mine = {path: path.read_bytes() for path in model.iterdir()}
    assert train(3).step == 3
    assert {path: path.read_bytes() for path in model.iterdir()} == mine


def test_the_adapter_outlasts_a_model_that_does_not_fit_on_the_disk(replayed, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    config = replayed(**LORA, train={"steps": 1}, checkpoint={"every": None})
    monkeypatch.setattr(final_model, "write_model", no_room)
    with pytest.raises(RunError, match=r"cannot write .*model: .*No space left"):
        megatron_grpo.train(config)
    weights = parse_config(config).output_dir / "adapter" / "adapter_model.safetensors"
    assert any(tensor.any() for name, tensor in load_file(weights).items() if "lora_B" in name)
    with pytest.raises(InputError, match="finished at step 1, and has no checkpoint"):
        megatron_grpo.train(config)
    assert weights.is_file()


def test_a_run_without_an_adapter_must_write_its_model(replayed):
    with pytest.raises(InputError, match="merged_model: false needs LoRA"):
        parse_config(replayed(checkpoint={"merged_model": False}))
