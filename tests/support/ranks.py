"""Run a function on several real ranks. They fork from a server that has the imports, so a launch takes no time."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.tiny import FAMILY_SIZES

_CONTEXT = multiprocessing.get_context("forkserver")
_FAMILIES = [family.removesuffix("_text") for family in FAMILY_SIZES]
_CONTEXT.set_forkserver_preload(
    [
        "megatron_grpo.trainer",
        "megatron_grpo.verify.run",
        "megatron_grpo.cli.main",
        "tests.support.tiny",
        "pytest",
        *(f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES),
        "tests.support.frozen",
    ]
)


@dataclass
class Outcome:
    codes: list[int]
    results: list
    output: str  # stdout and stderr of all ranks


class Job:
    def __init__(self, size, function, *args):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        (self._folder / "output").touch()
        self.processes = [
            _CONTEXT.Process(target=_rank_main, args=(rank, size, self._folder, function, args)) for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def output(self):
        return (self._folder / "output").read_text()

    def kill(self):
        for process in self.processes:
            process.kill()

    def wait(self, timeout=300):
        deadline = time.monotonic() + timeout
        try:
            for process in self.processes:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in self.processes]
            assert None not in codes, f"the ranks hang, with exit codes {codes}:\n{self.output()}"
            paths = [self._folder / f"result-{rank}" for rank in range(len(codes))]
            results = [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
            return Outcome(codes, results, self.output())
        finally:
            self.kill()
            self._scratch.cleanup()


def run_ranks(size, function, *args):
    """Each rank's result. The function joins the world itself, as `megatron_grpo.train` does."""
    outcome = Job(size, function, *args).wait()
    assert not any(outcome.codes), outcome.output
    return outcome.results


def _rank_main(rank, size, folder, function, args):
    import torch

    from megatron_grpo.parallel.environment import STORE_VARIABLE
    from megatron_grpo.telemetry.console import log_to_stderr

    output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    log_to_stderr()
    torch.set_num_threads(1)
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({key: str(value) for key, value in places.items()} | {STORE_VARIABLE: str(folder / "store")})
    result = function(*args)
    (folder / f"partial-{rank}").write_bytes(pickle.dumps(result))
    (folder / f"partial-{rank}").rename(folder / f"result-{rank}")
