"""What a rank finds on its machine, and sets there: GPUs, variables and the rendezvous store."""

import os
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from megatron_grpo.cli.main import main
from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.engines.vllm.launch.command import ServerSpec
from megatron_grpo.parallel import device
from megatron_grpo.parallel.world import join_world
from tests.support.ranks import Job, run_ranks
from tests.support.runs import Run, write_config

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
REMEDY = 'To use the CPU on purpose, set CUDA_VISIBLE_DEVICES=""'
without_a_gpu = pytest.mark.skipif(device._has_gpu(), reason="this machine's own GPU would be found")


@pytest.fixture
def add_card(tmp_path, monkeypatch):
    """Puts a card on a PCI bus of the test's own."""
    monkeypatch.setattr(device, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def add(vendor="0x10de", kind="0x030200"):
        (card := tmp_path / "pci" / f"{vendor}-{kind}").mkdir(parents=True)
        (card / "vendor").write_text(f"{vendor}\n")
        (card / "class").write_text(f"{kind}\n")

    return add


@without_a_gpu
@pytest.mark.parametrize("command", ["train", "check", "verify", "eval"])
def test_a_gpu_that_a_cuda_build_cannot_use_is_an_error(
    add_card, live, prompts, capsys, tmp_path, monkeypatch, command
):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", init)
    (tmp_path / "nvidia0").touch()
    config = live(data={"eval": prompts})
    assert main([command, write_config(config)]) == 2
    output = capsys.readouterr()
    assert "too old. This build needs a driver for CUDA" in output.err
    assert REMEDY in output.err
    assert "ready to train" not in output.out
    assert not Run(config).folder.exists()


@without_a_gpu
def test_the_cpu_is_taken_with_a_warning_where_that_may_be_meant(add_card, tmp_path, monkeypatch, caplog):
    def warning():
        caplog.clear()
        assert device.claim_device().type == "cpu"
        return caplog.text

    add_card(vendor="0x8086")
    add_card(kind="0x060400")  # a bridge
    (tmp_path / "nvidiactl").touch()
    assert not warning()
    add_card()
    assert "has an NVIDIA GPU" in warning()
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    assert "it is a CPU build" in warning()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not warning()


OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 11040; return 0; }
int nvmlInit(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; }
"""


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch (make test-python312)")
def test_an_old_driver_is_named_and_the_quick_start_only_warns(live, tmp_path):
    """Torch's real CUDA runtime meets libraries that answer as a driver for CUDA 11.4 does."""
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", tmp_path / name, "-"]
        subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)
    host = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}

    def run(*arguments):
        return subprocess.run([sys.executable, "-m", *arguments], env=host, capture_output=True, text=True)

    refused = run("megatron_grpo", "train", write_config(live()))
    assert refused.returncode == 2
    (message,) = refused.stderr.splitlines()
    assert "driver on your system is too old (found version 11040)" in message
    assert REMEDY in message
    asked = run("megatron_grpo.parallel.device")
    assert asked.returncode == 1
    assert "the quick start will run on the CPU" in asked.stderr


WATCH_CUDA_START = f"""
import os, sys, torch

def is_available():
    print(os.environ.get("{CONNECTIONS}"), flush=True)
    os._exit(0)

torch.cuda.is_available = is_available
"""


@pytest.mark.parametrize(
    "call",
    [
        "import megatron_grpo; megatron_grpo.train(sys.argv[1])",
        "from megatron_grpo.cli.main import main; main(['verify', sys.argv[1]])",
    ],
)
def test_the_number_of_device_queues_is_set_before_anything_asks_for_cuda(live, call):
    command = [sys.executable, "-c", WATCH_CUDA_START + call, write_config(live())]
    assert subprocess.check_output(command, text=True) == "1\n"


@pytest.mark.parametrize("users_value", [None, "8"])
def test_that_number_is_the_users_to_choose_and_ours_reaches_no_server(monkeypatch, users_value):
    monkeypatch.setenv(CONNECTIONS, users_value) if users_value else monkeypatch.delenv(CONNECTIONS, raising=False)
    server = ServerSpec(VllmConfig(executable=sys.executable), "model", torch.float32, None, gpus=())
    with join_world():
        assert os.environ[CONNECTIONS] == (users_value or "1")
        assert server.environment().get(CONNECTIONS) == users_value
    assert os.environ.get(CONNECTIONS) == users_value


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _meet_by_tcp(port):
    del os.environ["MEGATRON_GRPO_STORE"]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))


def _store_timeouts(kind, port):
    if kind == "tcp":
        _meet_by_tcp(port)
    if kind == "borrowed":
        store = dist.FileStore(os.environ["MEGATRON_GRPO_STORE"], -1)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
    with join_world(timeout=7200):
        inside = dist.distributed_c10d._get_process_group_store(dist.new_group()).timeout
        waited = dist.distributed_c10d._get_default_store().underlying_store.timeout
        dist.barrier()
    return min(inside, waited), store.timeout if kind == "borrowed" else None


@pytest.mark.parametrize("kind", ["file", "tcp", "borrowed"])
def test_no_store_gives_up_before_the_monitor_does(kind):
    for inside, afterwards in run_ranks(2, _store_timeouts, kind, _free_port()):
        assert inside > timedelta(seconds=7200)
        assert afterwards == (timedelta(seconds=300) if kind == "borrowed" else None)


def _train_without_the_second_rank(config, port):
    os.environ["WORLD_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = "2"
    if port:
        _meet_by_tcp(port)
    sys.exit(main(["train", config]))


@pytest.mark.parametrize(
    ("tcp", "message"),
    [(False, "no progress for 1 s (train.timeout): rank 1 died or froze in start-up"), (True, "did not meet at 127")],
)
def test_a_rank_that_never_comes_is_waited_for_only_as_long_as_the_timeout(live, tcp, message):
    config = write_config(live(train={"timeout": 1}))
    outcome = Job(1, _train_without_the_second_rank, config, tcp and _free_port()).wait(100)
    assert outcome.codes == [1]
    assert message in outcome.output
