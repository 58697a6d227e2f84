import dataclasses
import json
import shlex
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from megatron_grpo.config import parse_config
from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.vllm import VllmEngine
from megatron_grpo.models.source import open_model
from tests.support.tiny import save_tiny_model
from tests.support.vllm import fake_vllm
from tests.support.vllm.fake_vllm import FakeVllm
from tests.support.vllm.servers import command, real_executable, settings, sync, wait_for_text


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """With two traps that published models have: sampling defaults, and a stored copy of the tied head."""
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), head_dim=32)  # the least that vLLM's CPU kernels take
    defaults = {"do_sample": True, "top_k": 2, "repetition_penalty": 1.5, "temperature": 0.1, "eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.fixture
def weights(model_folder):
    return {name: torch.zeros(shape) for name, shape in open_model(str(model_folder)).architecture.shapes().items()}


@pytest.fixture
def make_engine(model_folder, tmp_path):
    with ExitStack() as stack:

        def make(model=model_folder, context=None, **vllm):
            shapes = open_model(str(model)).architecture.streamed()
            alone = EngineContext(model, shapes, torch.float32, torch.device("cpu"), max_tokens=400)
            config = parse_config(settings(model, tmp_path, **vllm))
            engine = VllmEngine(config, dataclasses.replace(alone, **context or {}))
            stack.callback(engine.close)
            return engine

        yield make


@pytest.fixture
def loaded(make_engine, weights):
    """An engine whose stand-in servers have version 5."""

    def make(*servers, **vllm):
        engine = make_engine(urls=[server.url for server in servers], **vllm)
        sync(engine, weights, 5)
        return engine

    return make


@pytest.fixture
def make_leaders(make_engine):
    """The engines of one run. What they do together needs a thread for each."""

    def make(count, **vllm):
        values, barrier = [None] * count, threading.Barrier(count, timeout=60)

        def make_leader(index):
            def gather(value):
                values[index] = value
                barrier.wait()
                gathered = list(values)
                barrier.wait()
                return gathered

            return make_engine(context={"leader_index": index, "leader_count": count, "gather": gather}, **vllm)

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(make_leader, range(count)))

    return make


@pytest.fixture
def make_fake(model_folder):
    servers = []

    def make():
        servers.append(server := FakeVllm(model_folder))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield make
    for server in servers:
        server.close()


@pytest.fixture
def executable(tmp_path):
    """A stand-in for the `vllm` program."""
    path = tmp_path / "program"
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", fake_vllm.__file__])} "$@"\n')
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def fake(make_fake):
    return make_fake()


@pytest.fixture(scope="session")
def urls(model_folder, tmp_path_factory):
    """Two real servers from `megatron-grpo serve`; the second has TP=2."""
    folder = tmp_path_factory.mktemp("servers")
    config = folder / "config.yaml"
    config.write_text(yaml.safe_dump(settings(model_folder, folder, executable=real_executable())))
    with ExitStack() as stack:
        logs = {tensor: folder / f"tp{tensor}.log" for tensor in (1, 2)}
        started = {
            log: stack.enter_context(command(log, "serve", config, f"vllm.tensor={tensor}", "--port=0"))
            for tensor, log in logs.items()
        }
        yield [wait_for_text(process, log, "vllm.urls=[").partition("]")[0] for log, process in started.items()]
