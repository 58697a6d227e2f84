"""Run a config as a user would, and read what it wrote."""

import json
import time
from pathlib import Path

import psutil
import yaml
from safetensors.torch import load_file

import megatron_grpo
from megatron_grpo.config import parse_config
from megatron_grpo.parallel.layout import Layout
from tests.support import oracle
from tests.support.ranks import Job
from tests.support.recorded import read_jsonl


def start(config, before=None):
    """`before` runs on each rank first, to plant a fault."""
    return Job(Layout.resolve(parse_config(config).parallel).world_size, _train, config, before)


def train(config, before=None):
    outcome = start(config, before).wait()
    assert not any(outcome.codes), outcome.output
    return Run(config, outcome.output)


def _train(config, before):
    if before:
        before()
    megatron_grpo.train(config)


def write_config(config):
    path = Path(f"{config['output_dir']}.yaml")
    path.write_text(yaml.safe_dump(config))
    return str(path)


def wait_for(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stored_tensors(folder):
    paths = list(Path(folder).glob("model*.safetensors"))
    assert paths, f"{folder} holds no weights"
    return {name: tensor for path in paths for name, tensor in load_file(path).items()}


class Run:
    def __init__(self, config, output=""):
        self.folder, self.output = Path(config["output_dir"]), output

    @property
    def steps_logged(self):
        path = self.folder / "metrics.jsonl"
        return path.read_text().count("\n") if path.exists() else 0

    @property
    def metrics(self):
        return read_jsonl(self.folder / "metrics.jsonl")

    @property
    def status(self):
        return json.loads((self.folder / "run.json").read_text())

    @property
    def checkpoints(self):
        return sorted(path.name for path in (self.folder / "checkpoints").iterdir())

    @property
    def rollouts(self):
        return [line for path in sorted(self.folder.glob("rollouts/*.jsonl")) for line in read_jsonl(path)]

    @property
    def rows_drawn(self):
        """The data row of each group, in order."""
        return [
            int(text.split()[-1]) for text in {(r["step"], r["group"]): r["prompt"] for r in self.rollouts}.values()
        ]

    @property
    def weights(self):
        return stored_tensors(self.folder / "model")

    def column(self, key):
        return [line[key] for line in self.metrics]

    def assert_identical(self, other):
        assert self.rollouts == other.rollouts
        for key in ("step", "loss", "grad_norm", "reward", "kl", "lr"):
            assert self.column(key) == other.column(key), key
        assert oracle.worst_error(self.weights, other.weights)[0] == 0
