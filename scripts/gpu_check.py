"""`make gpu-check`: run the GPU tests side by side, then the benchmarks. It installs nothing and needs no network."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

LIMIT_SECONDS = 1200
AT_ONCE = 8  # stages of tests, where there are as many cores
BENCHMARK = ["benchmarks", "--device", "cuda", "--dtype", "bfloat16"]
# Asked in another process, so that this one holds no memory on the GPU.
PROBE = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"gpu-check needs a CUDA GPU, and torch {torch.__version__} in {sys.executable} sees none.")
from megatron_grpo.kernels.nvidia import status
print(torch.cuda.get_device_name(), "with torch", torch.__version__, file=sys.stderr)
for package in ("transformer_engine", "apex"):
    print(package, status(package).problem or "works", file=sys.stderr)
print(status("transformer_engine").installed)
"""
ENVIRONMENT = {
    "TEST_DEVICE": "cuda",
    "TRITON_INTERPRET": "0",
    "HF_HUB_OFFLINE": "1",
    "NVIDIA_TF32_OVERRIDE": "0",  # Transformer Engine's float32 GEMMs would keep 10 bits
}


def run(module: list[str], seconds: float, log: IO[str] | None = None) -> str:
    if seconds <= 0:
        return "NOT RUN, for lack of time"
    with subprocess.Popen([sys.executable, "-m", *module], stdout=log, stderr=log, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers and reward workers


def run_stages(stages: dict[str, list[str]], at_once: int, deadline: float) -> list[tuple[str, str, float]]:
    """Each one's name, outcome and seconds. Its output is printed whole, when it ends."""

    def run_stage(name: str) -> tuple[str, str, float]:
        start = time.monotonic()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            outcome = run(stages[name], deadline - start, log)
            log.seek(0)
            print(f"\n== {name}\n{log.read()}", end="", flush=True)
        return name, outcome, time.monotonic() - start

    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(run_stage, stages))


def main() -> int:
    deadline = time.monotonic() + LIMIT_SECONDS
    os.chdir(Path(__file__).parent.parent)
    os.environ.update(ENVIRONMENT)
    needed = ("torch", "megatron", "transformers", "pydantic", "math_verify", "pytest", "hypothesis")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Run `pip install -e . pytest hypothesis` first.")
    probe = subprocess.run([sys.executable, "-c", PROBE], stdout=subprocess.PIPE, text=True)
    if probe.returncode:
        return 1

    def tests(files: str, marks: str = "not te") -> list[str]:
        paths = (f"tests/{name}.py" for name in files.split())
        return ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks, *paths]

    # One process each, the longest first: after an illegal memory access, all later CUDA calls of a process fail.
    checks = {
        "layouts": tests("end_to_end/gpu/test_layouts"),
        "sampler": tests("end_to_end/gpu/test_sampler"),
        "training": tests("end_to_end/gpu/test_training"),
        "attention": tests("kernels/attention/test_attention"),
        "kernels": tests("kernels/head/test_triton kernels/layers/test_layers"),
        "adapters": tests("end_to_end/gpu/test_adapters_and_teachers"),
        "delta-net": tests("kernels/delta/test_delta_net kernels/delta/test_delta_rule_fla"),
        "offload": tests("end_to_end/gpu/test_offload kernels/test_host_copies"),
        "long-rows": tests("end_to_end/gpu/test_long_rows"),
        "ipc": tests("end_to_end/gpu/test_shared_buffer"),
    }
    if probe.stdout.split()[-1] == "True":
        checks["transformer-engine"] = tests("end_to_end/gpu/test_transformer_engine", "te")
    options = {"step": ["--rounds", "1"], "sampler": ["--rounds", "1"]}
    options |= {name: ["--rounds", "3"] for name in ("groups", "dense", "experts", "host")}
    options["offload"] = ["--rounds", "1"]
    options["head"] = ["--rounds", "3", "--shape", "16384x4096x151936"]
    timings = {
        f"time-{name}": [*BENCHMARK, name, *more, "--json", f"runs/gpu-check/{name}.json"]
        for name, more in options.items()
    }
    wanted = sys.argv[1:] or [*checks, *timings]
    if unknown := set(wanted) - {*checks, *timings}:
        sys.exit(f"this host has no stage {', '.join(sorted(unknown))}; it has {', '.join([*checks, *timings])}")

    results = []
    for stages, at_once in ((checks, min(AT_ONCE, len(os.sched_getaffinity(0)))), (timings, 1)):
        results += run_stages({name: stages[name] for name in wanted if name in stages}, at_once, deadline)
    print("", *(f"{name:20} {seconds:4.0f} s  {outcome}" for name, outcome, seconds in results), sep="\n")
    return int(any(outcome != "passed" for _, outcome, _ in results))


if __name__ == "__main__":
    sys.exit(main())
