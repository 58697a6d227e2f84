"""A tiny run that a test can hold in the middle of a step."""

import json
import os
from pathlib import Path

import yaml

from tests.support.cluster.namespace import wait_for
from tests.support.recorded import merged

STEPS = 4


def held_reward(completion_ids, folder, **columns):
    """A step that the test holds waits here."""
    run = Run(Path(folder[0]))
    if run.is_to_be_held():
        (run.folder / f"held-{os.getpid()}").touch()
        wait_for(lambda: not run.is_to_be_held())
    return [sum(ids) / len(ids) / 256 for ids in completion_ids]


class Run:
    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "config.yaml"
        self.output_dir = folder / """the "run's" 100%j #1 $(id)"""

    def write(self, model, **sections):
        self.folder.mkdir(exist_ok=True)
        rows = [{"prompt": f"{n} + 1 =", "folder": str(self.folder)} for n in range(16)]
        (self.folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        values = {
            "output_dir": self.output_dir.name,
            "model": {"path": model},
            "data": {"train": "prompts.jsonl"},
            "rewards": [{"function": "tests.support.cluster.runs:held_reward"}],
            "scoring": {"timeout": 600},
            "rollout": {"prompts_per_step": 4, "group_size": 4, "max_new_tokens": 6},
            "train": {"steps": STEPS},
            "optimizer": {"lr": 0.001},
            "checkpoint": {"every": 2},
            "slurm": {"nodes": 2, "gpus_per_node": 0},
        }
        self.config.write_text(yaml.safe_dump(merged(values, sections)))
        return self

    def hold(self, step):
        for path in self.folder.glob("held-*"):
            path.unlink()
        (self.folder / f"hold-{step}").touch()

    def is_to_be_held(self):
        return (self.folder / f"hold-{len(self.metrics()) + 1}").exists()

    def is_held(self):
        return any(self.folder.glob("held-*"))

    def release(self):
        for path in self.folder.glob("hold-*"):
            path.unlink()

    def status(self):
        return json.loads((self.output_dir / "run.json").read_text())

    def metrics(self):
        path = self.output_dir / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def results(self):
        """What must not depend on where, or in how many attempts, the steps ran."""
        keys = ("step", "loss", "grad_norm", "reward", "loss_tokens")
        return [{key: line[key] for key in keys} for line in self.metrics()]
