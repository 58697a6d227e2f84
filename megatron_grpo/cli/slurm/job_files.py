"""Refuse a job that names a missing file, before it waits in the queue. It reads and imports none of them."""

import os
from collections.abc import Iterator
from pathlib import Path

from megatron_grpo.config import Config
from megatron_grpo.data.readers.sources import find_files
from megatron_grpo.errors import InputError
from megatron_grpo.rewards.registry import import_path_of
from megatron_grpo.usercode.passed_objects import find_object


def require_files(config: Config) -> None:
    for name in config.object_names:
        find_object(name)
    slurm = config.slurm
    preparation = " ".join([slurm.setup, *slurm.srun_options, str(slurm.python)])
    for key, name in _named_paths(config):
        path = Path(name)
        # The job may copy it to its nodes, or mount it in a container.
        if any(str(place) in preparation for place in (path, *path.parents) if not os.path.exists(place)):
            continue
        if key.startswith("data."):
            find_files(path)
        elif not os.path.exists(path):
            raise InputError(f"{key}: {path}: no such file or folder")


def _named_paths(config: Config) -> Iterator[tuple[str, str]]:
    functions = {"algorithm.objective": config.algorithm.objective, "algorithm.advantage": config.algorithm.advantage}
    models = {"model.path": config.model.path, "lora.path": config.lora.path, "teacher.path": config.teacher.path}
    models["reference.path"] = config.reference.path
    if config.rollout.engine == "replay":
        yield "rollout.replay_path", str(config.rollout.replay_path)
    else:
        functions |= {f"rewards.{i}": import_path_of(reward.function) for i, reward in enumerate(config.rewards)}
        functions |= config.agent_paths
        for index, reward in enumerate(config.rewards):
            if reward.function == "reward_model":
                models[f"rewards.{index}.kwargs.path"] = reward.kwargs["path"]
        for key, name in config.data.named_sources():
            if not name.startswith(("hub:", "generated:")):
                yield key, name
    yield from ((key, path) for key, path in models.items() if path and os.path.isabs(path))
    for key, function in functions.items():
        if (file := function.rpartition(":")[0]).endswith(".py"):
            yield key, file
