"""Training as a user meets it, from the start of the process to its end."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
import yaml

from benchmarks import sft, workload
from benchmarks.random_models import shaped_like
from benchmarks.workload import GROUP_SIZE, MODEL, Workload
from megatron_grpo.models import open_model
from megatron_grpo.telemetry.utilization import peak_resident_bytes
from tests.support import tiny
from tests.support.recorded import merged, write_jsonl

Command = Callable[[Path], list[str]]  # from an empty folder, into whose `run` it writes


def beside_trl(job: Workload, rounds: int, baseline: Path | None) -> Iterator[dict[str, Any]]:
    commands: dict[str, Command] = {"ours": partial(_ours, job)}
    if baseline:
        commands["baseline"] = lambda folder: ["env", "-C", str(baseline.resolve()), *_ours(job, folder)]
    if find_spec("trl"):
        commands["TRL"] = partial(_trl, job)
    else:
        print("TRL is left out: pip install -e '.[bench]'", file=sys.stderr)
    compared = ("last step",) if job.at_defaults else ("seconds", "peak GiB")
    return _interleaved(commands, rounds, compared, job.model, job.at_defaults)


def step_beside_trl(rounds: int) -> Iterator[dict[str, Any]]:
    """Qwen2.5-1.5B's shape with random weights, 32 × 8 completions of 512 tokens, and prompts of about 200.

    A CPU takes two layers, a small vocabulary and a small step.
    """
    on_gpu, draw = torch.cuda.is_available(), random.Random(0)
    model = shaped_like("Qwen2.5-1.5B") if on_gpu else shaped_like("Qwen2.5-1.5B", 2, 8192)
    model.bos_token_id, model.eos_token_id = 1, tiny.EOS
    prompts = ["".join(draw.choices("abcdefgh ", k=draw.randint(100, 300))) for _ in range(64)]  # a token for each
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda" if on_gpu else "cpu"):
            transformers.AutoModelForCausalLM.from_config(model, dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
        tiny.tiny_tokenizer().save_pretrained(folder)
        job = Workload(prompts, *((512, 32) if on_gpu else (16, 2)), model=folder, at_defaults=True)
        yield from beside_trl(job, rounds, None)


def sft_beside_trl(questions: list[str], rounds: int) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as shared:
        path = Path(write_jsonl(Path(shared, "chats.jsonl"), sft.chats(questions)))
        commands: dict[str, Command] = {
            f"ours, budget {tokens}": partial(_train, sft.settings(path, tokens)) for tokens in (2048, "auto")
        }
        if find_spec("trl"):
            commands["TRL"] = lambda folder: [sys.executable, "-m", "benchmarks.sft", str(path), str(folder / "run")]
        yield from _interleaved(commands, rounds, ("seconds", "peak GiB"))


def at_ten_times(prompts: list[str], rounds: int) -> Iterator[dict[str, Any]]:
    """The larger step repeats the same four prompts, so that it holds ten times the tokens too."""
    jobs = [Workload(prompts[:4] * 10, prompts_per_step=count, steps=1) for count in (4, 40)]
    commands: dict[str, Command] = {f"{job.prompts_per_step} × {GROUP_SIZE}": partial(_ours, job) for job in jobs}
    return _interleaved(commands, rounds, ("time/step", "peak GiB"))


def with_ten_times_the_images(rounds: int) -> Iterator[dict[str, Any]]:
    jobs = [workload.pictures(count, steps=1) for count in (2, 20)]
    commands: dict[str, Command] = {f"{job.prompts_per_step} images": partial(_ours, job) for job in jobs}
    return _interleaved(commands, rounds, ("time/step", "peak GiB"), workload.VISION_MODEL)


def with_slow_rewards(rounds: int) -> Iterator[dict[str, Any]]:
    """On a tiny model, so that the machine is mostly waiting, as a cluster is for a judge or a sandbox."""
    job = Workload(
        [f"{'Slow' if n % 4 == 0 else 'Quick'} question {n}" for n in range(80)], max_new_tokens=32, steps=20
    )
    with tempfile.TemporaryDirectory() as folder:
        tiny.save_tiny_model(Path(folder), "qwen3")
        slow = {"model": {"path": folder}, "rewards": [{"function": f"{workload.__file__}:sometimes_slow_reward"}]}
        lags = {"lag 0": {}, "lag 1": {"lag": 1}, "streaming, lag 4": {"lag": 4, "streaming": True}}
        commands: dict[str, Command] = {name: partial(_ours, job, **slow, rollout=lag) for name, lag in lags.items()}
        yield from _interleaved(commands, rounds, ("seconds", "time/step"))


def _interleaved(
    commands: dict[str, Command], rounds: int, compared: tuple[str, ...], model: str = MODEL, may_use_gpu: bool = False
) -> Iterator[dict[str, Any]]:
    open_model(model)  # so that nobody's time includes the download
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            with tempfile.TemporaryDirectory() as folder:
                runs[name].append(_measure(command(Path(folder)), Path(folder, "run"), may_use_gpu))
    medians = [{key: statistics.median(run[key] for run in done) for key in done[0]} for done in runs.values()]
    for name, row in zip(runs, medians, strict=True):
        yield {"run": name, **row, **{f"{key} ÷ first": row[key] / medians[0][key] for key in compared}}


def _ours(job: Workload, folder: Path, **changes: Any) -> list[str]:
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in job.rows()))
    sizes = {"prompts_per_step": job.prompts_per_step, "group_size": GROUP_SIZE, "max_new_tokens": job.max_new_tokens}
    config = {
        "output_dir": "run",
        "model": {"path": job.model, "dtype": "float32"},
        "data": {"train": "prompts.jsonl", "shuffle": False},
        "rewards": [{"function": f"{workload.__file__}:varied_reward"}],
        "rollout": sizes,
        "train": {"steps": job.steps, "micro_batch_tokens": 1024},
        "checkpoint": {"every": None},
    }
    if job.at_defaults:
        config |= {"model": {"path": job.model}, "train": {"steps": job.steps}}
    if job.pictures:
        config["data"]["processor_kwargs"] = {"do_image_splitting": False}
    if job.max_turns:
        config["agent"] = {"tools": [f"{workload.__file__}:multiply"], "max_turns": job.max_turns}
        config["rewards"] = [{"function": f"{workload.__file__}:varied_episode_reward"}]
    return _train(merged(config, changes), folder)


def _train(config: dict[str, Any], folder: Path) -> list[str]:
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return [sys.executable, "-m", "megatron_grpo", "train", str(folder / "config.yaml")]


def _trl(job: Workload, folder: Path) -> list[str]:
    (folder / "workload.json").write_text(json.dumps(asdict(job)))
    return [sys.executable, "-m", "benchmarks.trl_run", str(folder / "workload.json"), str(folder / "run")]


def _measure(command: list[str], output_dir: Path, may_use_gpu: bool) -> dict[str, float]:
    """Memory is the kernel's high-water mark for the process, plus the most that its children held."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | ({} if may_use_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    with tempfile.TemporaryFile("w+") as log:
        start, parent, children = time.perf_counter(), 0, 0
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):
                parent = max(parent, peak_resident_bytes(process.pid) or process.memory_info().rss)
                children = max(children, sum(child.memory_info().rss for child in process.children(recursive=True)))
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()[-4000:]}")
    steps = [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]
    phases = [key for key in ("time/generate", "time/train", "time/step") if key in steps[0]]
    return {
        "seconds": seconds,
        "peak GiB": (parent + children) / 2**30,
        **{key: sum(step[key] for step in steps) for key in ("loss_tokens", *phases)},
        "last step": steps[-1]["time/step"],
        **{key: steps[-1][key] for key in ("logprob_gap", "loss") if key in steps[-1]},
    }
