"""The `vllm` section, and the devices, flags and environment that follow from it."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

from megatron_grpo.config import parse_config
from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.engines.vllm.launch.command import ServerSpec, assign_gpus, servable
from megatron_grpo.engines.vllm.launch.process import server_url
from megatron_grpo.errors import InputError
from megatron_grpo.models import open_model
from tests.support.vllm.servers import in_both_formats, settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"urls": ["localhost:8000"]}, "is not a URL"),
        ({"urls": ["http://localhost:80a"]}, "80a"),
        ({"urls": ["http://localhost:8000", "http://localhost:8000/v1/"]}, "listed twice"),
        ({"extra_args": ["--tensor_parallel_size=2"]}, "set vllm.tensor"),
        ({"extra_args": ["--host", "0.0.0.0"]}, "set vllm.host"),
        ({"extra_args": ["--max-num-seqs 4"]}, "write --max-num-seqs=4"),
        ({"devices": [1, 1]}, "a GPU twice"),
        ({"devices": [1, 2, 3], "tensor": 2}, "must divide"),
        ({"devices": [1, 2], "servers": 3}, "devices lists 2"),
        ({"start_timeout": 7200}, r"train.timeout \(7200\) .* above vllm.start_timeout \(7200\)"),
        ({"timeout": 9000}, r"above vllm.timeout \(9000\)"),
    ],
)
def test_bad_settings_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        parse_config(settings("model", "out", **values))


def test_the_executable_resolves_as_in_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vllm").mkdir()  # a clone, or a run's logs
    for written, meant in {"vllm": "vllm", "bin/vllm": str(tmp_path / "bin/vllm")}.items():
        assert parse_config(settings("model", "out", executable=written)).vllm.executable == meant


@pytest.mark.parametrize(
    ("values", "visible", "trainer", "expected"),
    [
        ({}, 0, 2, [()]),
        ({"servers": 2, "tensor": 2}, 0, 1, [(), ()]),
        ({}, 4, 2, [(2,), (3,)]),
        ({"tensor": 2}, 8, 3, [(3, 4), (5, 6)]),
        ({"servers": 1}, 8, 4, [(4,)]),
        ({"colocate": True, "tensor": 2}, 8, 4, [(0, 1), (2, 3)]),
        ({"colocate": True, "servers": 1}, 2, 0, [(0,)]),
        ({"devices": (7, 5)}, 8, 4, [(7,), (5,)]),
    ],
)
def test_servers_get_their_gpus(values, visible, trainer, expected):
    assert assign_gpus(VllmConfig(**values), visible, trainer) == expected


@pytest.mark.parametrize(
    ("values", "visible", "trainer", "message"),
    [
        ({}, 1, 1, "needs 1 GPU.*can have 0.*vllm.colocate"),
        ({"tensor": 4, "colocate": True}, 8, 2, "needs 4 GPU.*can have 2"),
        ({"devices": (0,)}, 2, 1, "which the trainer uses"),
        ({"devices": (2,)}, 2, 1, "only 2 are visible"),
        ({"devices": (0,)}, 0, 1, "there are none"),
    ],
)
def test_too_few_gpus_are_explained(values, visible, trainer, message):
    with pytest.raises(InputError, match=message):
        assign_gpus(VllmConfig(**values), visible, trainer)


def test_a_colocated_gpu_server_can_sleep_and_sees_only_its_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-abc,6")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    values = VllmConfig(executable=sys.executable, colocate=True, tensor=2, extra_args=("--max-num-seqs=4",))
    spec = ServerSpec(values, "model", torch.bfloat16, 100, (1, 2))
    command, environment = spec.command(8000), spec.environment()
    assert {"--enable-sleep-mode", "--gpu-memory-utilization=0.5", "--dtype=bfloat16"} < set(command)
    assert "--host=127.0.0.1" in command
    assert command[-1] == "--max-num-seqs=4"
    assert environment["CUDA_VISIBLE_DEVICES"] == "GPU-abc,6"
    assert not {"PYTORCH_CUDA_ALLOC_CONF", "VLLM_TARGET_DEVICE"} & environment.keys()


def environment_of(program):
    return ServerSpec(VllmConfig(executable=str(program)), "model", torch.float32, 100, ()).environment()


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_a_server_in_our_environment_gets_the_plugin_and_our_path_but_not_the_trainers_rank(monkeypatch, tmp_path):
    inherited = {"RANK": "1", "MASTER_PORT": "1", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    for name, value in (inherited | {"PYTHONPATH": "/mine"}).items():
        monkeypatch.setenv(name, value)
    for program in (sys.executable, write_program(tmp_path / "vllm", f"#!{sys.executable}\n")):
        environment = environment_of(program)
        assert not inherited.keys() & environment.keys()
        plugin, mine = environment["PYTHONPATH"].split(os.pathsep)
        assert mine == "/mine"
        assert set(os.listdir(plugin)) - {"__pycache__"} == {"__init__.py", "megatron_grpo_vllm"}


def test_a_server_in_another_environment_finds_the_plugin_and_nothing_of_ours(monkeypatch, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    report = "import importlib.util as u; print([n for n in ('torch', 'megatron_grpo_vllm') if u.find_spec(n)])"
    program = write_program(tmp_path / "other/bin/vllm", f"#!{tmp_path}/other/bin/python\n{report}")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # as our launcher sets it
    monkeypatch.setenv("PYTHONHOME", str(tmp_path / "ours"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{torch.__path__[0]}/lib:/usr/local/cuda/lib64")
    environment = environment_of(program)
    assert subprocess.check_output([program], env=environment, text=True) == "['megatron_grpo_vllm']\n"
    assert environment["LD_LIBRARY_PATH"] == "/usr/local/cuda/lib64"


@pytest.mark.parametrize(
    ("extra_args", "expected"),
    [
        (["--hf-overrides.a=1"], ["--hf-overrides.head_dtype=float32", "--hf-overrides.a=1"]),
        (['--hf-overrides={"a":1}', "-x"], ['--hf-overrides={"head_dtype": "float32", "a": 1}', "-x"]),
        (["-x", "--hf_overrides", '{"a": 1}'], ["-x", '--hf-overrides={"head_dtype": "float32", "a": 1}']),
    ],
)
def test_float32_logits_join_the_users_overrides(extra_args, expected):
    values = VllmConfig(executable=sys.executable, extra_args=extra_args)
    plain, wide = (ServerSpec(values, "model", torch.bfloat16, 100, (), on).command(8000) for on in (False, True))
    assert wide == plain[: -len(extra_args)] + expected


@pytest.mark.parametrize(
    ("host", "expected"),
    [("127.0.0.1", "http://127.0.0.1:80"), ("::1", "http://[::1]:80"), ("0.0.0.0", "http://first-node:80")],
)
def test_other_nodes_get_a_url_that_they_can_use(host, expected):
    assert server_url(host, 80, "first-node") == expected


@pytest.mark.parametrize(
    ("extra_args", "mode"),
    [
        (["--max-num-seqs=4", "--compilation-config={}"], "direct"),
        *(([flag], None) for flag in ("--quantization=fp8_per_block", "-q", "--cpu-offload-gb=4", "--config=a.yaml")),
    ],
)
def test_a_server_reloads_directly_unless_that_would_keep_it_from_starting(monkeypatch, extra_args, mode):
    monkeypatch.delenv("VLLM_RELOAD_MODE", raising=False)
    values = VllmConfig(executable=sys.executable, extra_args=tuple(extra_args))
    assert ServerSpec(values, "model", torch.bfloat16, 64, (0,)).environment().get("VLLM_RELOAD_MODE") == mode


def test_a_server_reads_only_hugging_faces_files_of_a_mistral_folder(tiny_model, tmp_path):
    source = open_model(str(in_both_formats(tiny_model("mistral"), tmp_path / "both")))
    with servable(source, torch.float32) as model:
        line = ServerSpec(VllmConfig(executable=sys.executable), model, torch.float32, 64, (), source=source).command(1)
        assert [path.resolve().name for path in Path(model).glob("*.safetensors")] == ["model.safetensors"]
    assert {"--config-format=hf", "--tokenizer-mode=hf", "--load-format=hf"} <= set(line)
