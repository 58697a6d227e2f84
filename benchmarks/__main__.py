"""Time the trainer and its head beside their peers. docs/performance.md explains each benchmark."""

import argparse
import json
import os
import platform
import re
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    agents,
    head,
    host,
    long_rows,
    planner,
    quantized,
    sampler,
    sandbox,
    training,
    whole_run,
    workload,
)
from megatron_grpo.kernels.choice import choose_kernels

IN_PROCESS = {  # as a run does, these take a GPU wherever there is one
    "sampler": sampler.sampler,
    "groups": training.groups,
    "experts": training.experts,
    "dense": training.dense,
    "prefix": training.prefix,
    "quantized": quantized.beside_a_plain_base,
    "offload": long_rows.offload,
    "fits": long_rows.fits,
    "host": host.host,
    "agents": agents.agents,
    "unit_tests": sandbox.beside_bare_interpreters,
}
WHOLE_RUNS = ("step", "gsm8k", "long", "tools", "sft", "images", "more_images", "scaling", "streaming")
NAMES = ("head", *IN_PROCESS, *WHOLE_RUNS, "trees", "traffic", "balance")
SHAPES = ("1024x576x49152", "2048x576x49152", "512x896x151936")
PACKAGES = ("torch", "megatron-core", "transformers", "trl", "triton", "liger_kernel", "transformer_engine")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--json", type=Path, default=Path("runs/benchmarks.json"), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, help="turns for each contender; 1 for whole processes, otherwise 5")
    parser.add_argument("--steps", type=int, choices=(1, 2), default=2, help="for gsm8k, long, tools and images")
    parser.add_argument("--gsm8k", type=Path, help="its training split as JSONL; from the hub by default")
    parser.add_argument("--baseline", type=Path, help="for those four: another checkout, to take turns with")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for the head")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="for the head")
    parser.add_argument("--shape", action="append", help="for the head: TOKENSxHIDDENxVOCABULARY; may repeat")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    if not all(re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", shape) for shape in options.shape or ()):
        parser.error(f"--shape looks like {SHAPES[0]}")
    if options.gsm8k and not options.gsm8k.is_file():
        parser.error(f"--gsm8k: {options.gsm8k} is not a file")
    if options.baseline and not (options.baseline / "megatron_grpo").is_dir():
        parser.error(f"--baseline: {options.baseline} is not a checkout")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")

    results: dict[str, Any] = {"machine": _machine(options.device, getattr(torch, options.dtype))}
    print(", ".join(f"{key} {value}" for key, value in results["machine"].items()))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name in options.names or NAMES:
        results[name] = list(_run(name, options))
        print(f"\n{name}\n{_table(results[name])}", flush=True)
        options.json.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _run(name: str, options: argparse.Namespace) -> Iterable[dict[str, Any]]:
    if name == "head":
        settings = options.device, getattr(torch, options.dtype), options.rounds or 5
        return (row for shape in options.shape or SHAPES for row in head.compare(shape, *settings))
    if name in IN_PROCESS:
        return IN_PROCESS[name](options.rounds or 5)
    if name == "step":
        return whole_run.step_beside_trl(options.rounds or 1)
    if name in ("trees", "traffic", "balance"):
        return getattr(planner, name)()
    if name == "streaming":
        return whole_run.with_slow_rewards(options.rounds or 1)
    if name == "sft":
        return whole_run.sft_beside_trl(workload.gsm8k_questions(options.gsm8k), options.rounds or 1)
    if name == "more_images":
        return whole_run.with_ten_times_the_images(options.rounds or 1)
    if name == "scaling":
        return whole_run.at_ten_times(workload.gsm8k_questions(options.gsm8k), options.rounds or 1)
    jobs = {"long": workload.stories, "tools": workload.products, "images": workload.pictures}
    job = jobs[name]() if name in jobs else workload.Workload(workload.gsm8k_questions(options.gsm8k))
    return whole_run.beside_trl(replace(job, steps=options.steps), options.rounds or 1, options.baseline)


def _machine(device: str, dtype: torch.dtype) -> dict[str, Any]:
    cpu = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu.read_text()) if cpu.exists() else None
    name = torch.cuda.get_device_name() if device == "cuda" else model[1] if model else platform.machine()
    versions = {package.name: package.version for package in distributions() if package.name in PACKAGES}
    kernels = choose_kernels("auto", device, dtype).description
    return {"device": name, "cores": os.cpu_count(), "kernels": kernels, **versions}


def _table(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
        return "" if value is None else str(value)

    keys = list(dict.fromkeys(key for row in rows for key in row))
    lines = [keys, ["---"] * len(keys), *([cell(row.get(key)) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


if __name__ == "__main__":
    main()
