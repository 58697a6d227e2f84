"""`make gpu-check`: run tests/gpu on the GPUs, then the benchmarks. It installs nothing and needs no network."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

LIMIT_SECONDS = 470
BENCHMARK = ["benchmarks", "--device", "cuda", "--dtype", "bfloat16", "--rounds", "3"]
# Asked in another process, so that this one holds no memory on the GPU.
PROBE = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"gpu-check needs a CUDA GPU, and torch {torch.__version__} in {sys.executable} sees none.")
from megatron_grpo.kernels.nvidia import status
print(torch.cuda.get_device_name(), "with torch", torch.__version__, file=sys.stderr)
for package in ("transformer_engine", "apex"):
    print(package, status(package).problem or "works", file=sys.stderr)
print(torch.cuda.device_count(), status("transformer_engine").installed)
"""
ENVIRONMENT = {
    "TEST_DEVICE": "cuda",
    "TRITON_INTERPRET": "0",
    "HF_HUB_OFFLINE": "1",
    "NVIDIA_TF32_OVERRIDE": "0",  # Transformer Engine's float32 GEMMs would keep 10 bits
}


def run(module: list[str], seconds: float) -> str:
    if seconds <= 0:
        return "NOT RUN, for lack of time"
    with subprocess.Popen([sys.executable, "-m", *module], start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its compilers and reward workers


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
        return ["pytest", "-q", "--tb=short", "-m", marks, *(f"tests/gpu/test_{name}.py" for name in files.split())]

    # One process each: after an illegal memory access, all later CUDA calls of a process fail.
    stages = {
        "kernels": tests("triton layer_kernels"),
        "attention": tests("attention delta_net delta_rule_fla"),
        "training": tests("training adapters_and_teachers"),
        "offload": tests("offload"),
        "ipc": tests("shared_buffer"),
    }
    if probe.stdout.split()[-1] == "True":
        stages["transformer-engine"] = tests("transformer_engine", "te")
    if int(probe.stdout.split()[-2]) > 1:
        stages["layouts"] = tests("layouts")
    for name, options in (("dense", []), ("experts", []), ("head", ["--shape", "16384x4096x151936"])):
        stages[f"time-{name}"] = [*BENCHMARK, name, *options, "--json", f"runs/gpu-check/{name}.json"]
    if unknown := set(sys.argv[1:]) - set(stages):
        sys.exit(f"this host has no stage {', '.join(sorted(unknown))}; it has {', '.join(stages)}")

    results = []
    for name in sys.argv[1:] or stages:
        print(f"\n== {name}", flush=True)
        start = time.monotonic()
        results.append((name, run(stages[name], deadline - start), time.monotonic() - start))
    print("", *(f"{name:20} {seconds:4.0f} s  {outcome}" for name, outcome, seconds in results), sep="\n")
    return int(any(outcome != "passed" for _, outcome, _ in results))


if __name__ == "__main__":
    sys.exit(main())
