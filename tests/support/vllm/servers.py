"""Weight streams from transformers models, and the reference that vLLM's log-probs are held to."""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from megatron_grpo.engines.loop import together
from megatron_grpo.records import Request, Sampling
from megatron_grpo.sync.buckets import Bucket, plan_buckets

SAMPLING = Sampling(max_new_tokens=8, temperature=0.7, stop_ids=frozenset({2}))
LONG_PROMPT = [3 + index % 17 for index in range(300)]  # more than two of the CPU backend's cache blocks


def real_executable():
    if not (executable := os.environ.get("VLLM_EXECUTABLE")):
        pytest.fail("set VLLM_EXECUTABLE to the path that scripts/install_vllm_cpu.sh prints, or run `make test-vllm`")
    return executable


def settings(model, output_dir, **vllm):
    """A config for an engine alone: its data and reward are never opened."""
    return {
        "output_dir": str(output_dir),
        "model": {"path": str(model)},
        "data": {"train": "unused.jsonl"},
        "rewards": [{"function": "unused:reward"}],
        "rollout": {"engine": "vllm"},
        "vllm": vllm,
    }


def in_both_formats(model, folder):
    """As Mistral publishes its models. Only Hugging Face's files can be read here."""
    shutil.copytree(model, folder)
    for name in ("params.json", "tekken.json", "consolidated.safetensors"):
        (folder / name).write_text("{}")
    return folder


def stream(tensors, bucket_bytes=20_000):
    """Buckets so small that the parts of vLLM's fused layers arrive apart."""
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for part in plan_buckets(shapes, torch.float32, bucket_bytes):
        yield Bucket(part, torch.cat([tensors[name].detach().flatten() for name in part]))


def sync(engine, tensors, version):
    with engine.paused():
        engine.load_weights(stream(tensors) if engine.receives_weights else [], version)


def sync_all(leaders, tensors, version):
    with ThreadPoolExecutor(len(leaders)) as pool:
        list(pool.map(lambda engine: sync(engine, tensors, version), leaders))


def requests(groups, size=2, prompt=LONG_PROMPT, sampling=SAMPLING):
    """Each group's prompt has a last token of its own. Seeds count from 10."""
    return [
        Request(f"sample {index} of group {group}", [*prompt, 3 + group], sampling, 10 + group * size + index)
        for group in range(groups)
        for index in range(size)
    ]


def generate(engine, asked):
    return engine.loop.run(together(map(engine.sample, asked)))


@torch.no_grad()
def gap(model, prompt, ids, logprobs, temperature=SAMPLING.temperature):
    """The largest difference between these log-probs and the model's."""
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    expected = (logits / temperature).log_softmax(-1)[range(len(ids)), ids]
    return (expected - torch.tensor(logprobs)).abs().max().item()


def unsynced_gap(model, url):
    """For whatever weights the server holds, which an engine would not sample from."""
    parameters = {"max_tokens": 8, "temperature": SAMPLING.temperature, "seed": 0, "logprobs": 0, "ignore_eos": True}
    [choice] = fetch(f"{url}/inference/v1/generate", {"token_ids": LONG_PROMPT, "sampling_params": parameters})[
        "choices"
    ]
    return gap(model, LONG_PROMPT, choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]])


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def fetch(url, body=None):
    """A GET, or with a body a POST, that must succeed."""
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(processes):
    assert processes
    wait_for(lambda: not any(map(is_alive, processes)), seconds=60)


@contextmanager
def command(log, *arguments):
    """`megatron-grpo` in the background, with its output in `log`."""
    with log.open("w") as output:
        line = [sys.executable, "-m", "megatron_grpo", *map(str, arguments)]
        process = subprocess.Popen(line, stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for_text(process, log, text):
    wait_for(lambda: text in log.read_text() or process.poll() is not None)
    assert text in log.read_text(), log.read_text()
    return log.read_text().partition(text)[2]
