"""Measure the vLLM bridge on CPU.

    python benchmarks/vllm_sync.py sync --executable "$(scripts/install_vllm_cpu.sh)"
    python benchmarks/vllm_sync.py lag --executable "$(scripts/install_vllm_cpu.sh)"

`sync` times each transport beside a bare gloo broadcast of the same buckets, in interleaved rounds, and measures the
peak extra memory on both sides. `lag` trains the quick start through vLLM at lag 0 and 1, and streamed at lag 2.
"""

import argparse
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from megatron_grpo.config import load_config
from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.vllm import VllmEngine
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import channels
from megatron_grpo.models.source import open_model
from megatron_grpo.sync.buckets import Bucket, fill_buckets

CPU = torch.device("cpu")
BARE = "bare broadcast"
STOCK = "folder, stock server"
TRANSPORTS = ("broadcast", "shared", "folder", STOCK)


def receive_bare(store: str, sizes: list[int]) -> None:
    group = channels.join_group(dist.FileStore(store, 2), 1, 2, "127.0.0.1", CPU, timeout=3600)
    buffer = torch.zeros(max(sizes))
    while True:
        for size in sizes:
            channels.broadcast(group, buffer[:size]).wait()
        group.barrier().wait()


@contextmanager
def bare_broadcast(buckets: list[Bucket], folder: Path) -> Iterator[Callable[[], None]]:
    """The floor: another process takes the bytes into one warm buffer, and does nothing with them."""
    store, sizes = str(folder / "store"), [len(bucket.data) for bucket in buckets]
    receiver = multiprocessing.get_context("spawn").Process(target=receive_bare, args=(store, sizes), daemon=True)
    receiver.start()
    group = channels.join_group(dist.FileStore(store, 2), 0, 2, "127.0.0.1", CPU, timeout=3600)

    def send() -> None:
        for bucket in buckets:
            channels.broadcast(group, bucket.data).wait()
        group.barrier().wait()

    try:
        yield send
    finally:
        receiver.kill()


def seconds(function: Callable[..., None], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def peak_mib(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def extra_mib(engine: VllmEngine, buckets: list[Bucket], pids: list[int]) -> list[float]:
    """How far each process's resident memory rises in a sync whose buckets are made one by one, as a trainer's are."""
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = [peak_mib(pid) for pid in pids]
    engine.load_weights((Bucket(bucket.shapes, bucket.data.clone()) for bucket in buckets), 0)
    return [peak_mib(pid) - start for pid, start in zip(pids, before, strict=True)]


def measure_sync(options: argparse.Namespace, folder: Path) -> None:
    source = open_model(options.model)
    shapes = source.architecture.shapes()
    buckets = list(fill_buckets(shapes, source.read, torch.float32, CPU, int(options.bucket_mib * 2**20)))
    context = EngineContext(source.folder, shapes, torch.float32, CPU, max_tokens=256)

    def engine(*overrides: str) -> closing[VllmEngine]:
        return closing(VllmEngine(load_config("quickstart", [f"output_dir={folder}", *overrides]), context))

    times, memory = defaultdict(list), defaultdict(list)
    with engine(f"vllm.executable={options.executable}") as owner, bare_broadcast(buckets, folder) as bare:
        worker = next(child for child in psutil.Process().children(recursive=True) if "EngineCor" in child.name())
        for _ in range(options.rounds):
            for transport in TRANSPORTS:
                with engine(f"vllm.urls=[{owner.urls[0]}]", f"vllm.transport={transport.partition(',')[0]}") as sender:
                    if transport == STOCK:  # the same server, reloading as it would without our plug-in
                        sender._transport._with_plugin = set()
                    memory[transport].append(extra_mib(sender, buckets, [os.getpid(), worker.pid]))
                    times[BARE].append(seconds(bare))
                    times[transport].append(seconds(sender.load_weights, buckets, 1))

    sizes = [bucket.data.nbytes / 2**20 for bucket in buckets]
    print(f"{options.model}: {sum(sizes):.0f} MiB in {len(sizes)} buckets of up to {max(sizes):.0f} MiB")
    print("| Transport | Median s | Range s | Against bare | Extra MiB, sender | Extra MiB, server |")
    print("| --- " * 6 + "|")
    for name, values in times.items():
        median = statistics.median(values)
        peaks = [f"{max(side):.0f}" for side in zip(*memory[name], strict=True)] or ["", ""]
        ratio = median / statistics.median(times[BARE])
        print(f"| {name} | {median:.2f} | {min(values):.2f}–{max(values):.2f} | {ratio:.2f}× | {' | '.join(peaks)} |")


def read_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def measure_lag(options: argparse.Namespace, folder: Path) -> None:
    # Trainer and server get half of the cores each, as they would each have GPUs of their own.
    environment = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // 2))} | os.environ
    rows = []
    for lag in (0, 1, 2):
        output = folder / f"lag-{lag}"
        overrides = [f"output_dir={output}", "rollout.engine=vllm", f"rollout.lag={lag}", "checkpoint.every=null"]
        overrides.append(f"rollout.streaming={str(lag > 1).lower()}")
        train = [sys.executable, "-m", "megatron_grpo", "train", "quickstart", f"vllm.executable={options.executable}"]
        subprocess.run([*train, *overrides, *options.overrides], env=environment, stdout=sys.stderr, check=True)
        steps, evaluations = read_lines(output / "metrics.jsonl"), read_lines(output / "eval.jsonl")
        phases = ("step", "sync", "generate", "train")
        times = " | ".join(f"{statistics.median(step[f'time/{phase}'] for step in steps):.1f}" for phase in phases)
        rows.append(f"| {lag} | {times} | {evaluations[0]['reward']:.2f} → {evaluations[-1]['reward']:.2f} |")
    print("| Lag | Median step s | Sync s | Waiting for rollouts s | Training s | Held-out reward |")
    print("| --- " * 6 + "|", *rows, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    sync, lag = commands.add_parser("sync"), commands.add_parser("lag")
    for command, measure in ((sync, measure_sync), (lag, measure_lag)):
        command.add_argument("--executable", default="vllm", help="the vllm program")
        command.set_defaults(measure=measure)
    sync.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    sync.add_argument("--bucket-mib", type=float, default=128)
    sync.add_argument("--rounds", type=int, default=7)
    lag.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="overrides for each run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.measure(options, Path(folder))


if __name__ == "__main__":
    main()
