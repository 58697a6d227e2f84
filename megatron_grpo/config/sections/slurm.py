"""The section for `megatron-grpo submit`."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from megatron_grpo.config.sections.base import MAX_RANKS, Section

# SLURM reads 12 and 12:00 as twelve minutes, and other YAML readers turn 12:00:00 into 43200. Both are refused.
_TIME = re.compile(r"(?:([0-9]+)-)?([0-9]+):([0-5][0-9]):([0-5][0-9])")
_ONE_TASK = "each node runs one torchrun; set slurm.ranks_per_node"
_RESERVED_OPTIONS = {
    "--nodes": "set slurm.nodes",
    "--time": "set slurm.time",
    "--signal": "set slurm.warning",
    "--cpus-per-task": "set slurm.cpus_per_node",
    "--ntasks": _ONE_TASK,
    "--ntasks-per-node": _ONE_TASK,
    "--array": "its jobs would share one output_dir",
}
_RESERVED_SRUN_OPTIONS = {
    **dict.fromkeys(("--nodes", "--nodelist", "--ntasks", "--ntasks-per-node"), "the job places its own steps"),
    **dict.fromkeys(("--gpus", "--gpus-per-task", "--gpu-bind"), "each step takes all the GPUs of its nodes"),
    **dict.fromkeys(("--output", "--label"), "the job reads what its steps print"),
    "--export": "export variables in slurm.setup",
}
_Word = Annotated[str, Field(min_length=1)]


class SlurmConfig(Section):
    """What `submit` asks SLURM for. docs/cluster.md has the details."""

    nodes: int = Field(1, ge=1, le=MAX_RANKS)
    """Nodes in the job, `vllm_nodes` included."""
    gpus_per_node: int = Field(8, ge=0, le=1024)
    """GPUs to use on each node. 0 asks for none."""
    cpus_per_node: int | None = Field(None, ge=1)
    """CPUs on each node. null: whole nodes, with all their memory."""
    ranks_per_node: int | None = Field(None, ge=1, le=1024)
    """Trainer ranks on each node. null: one for each GPU, or one with no GPUs."""
    vllm_nodes: int = Field(0, ge=0, le=MAX_RANKS)
    """This many of the nodes run only vLLM servers, one for each `vllm.tensor` GPUs."""
    time: str | None = None
    """The limit of one attempt, as 12:00:00 or 2-00:00:00. null: the partition's default."""
    warning: int = Field(600, ge=1, le=65535)
    """Seconds before the limit at which the run is told to stop. Cover one step, one evaluation and one save."""
    partition: str | None = Field(None, min_length=1)
    """null: the cluster's default."""
    account: str | None = Field(None, min_length=1)
    """null: the user's default."""
    options: tuple[str, ...] = ()
    """More options for sbatch, such as [--qos=high, --constraint=h100]."""
    srun_options: tuple[str, ...] = ()
    """More options for every srun in the job, such as pyxis's [--container-image=IMAGE, --container-mounts=/a:/a]."""
    python: _Word | Annotated[tuple[_Word, ...], Field(min_length=1)] | None = None
    """The job's interpreter, or a command that ends in one, such as [apptainer, exec, --nv, IMAGE, python]. null: the
    one that submits."""
    offline: bool = False
    """The nodes have no network: `submit` fetches the model and data first, and the job reads only that cache."""
    setup: str = ""
    """Shell lines that run first in the job, such as `module load cuda`."""

    @field_validator("time", mode="before")
    @classmethod
    def _check_time(cls, time: Any) -> Any:
        if time is not None and not (isinstance(time, str) and _TIME.fullmatch(time)):
            raise ValueError(f"{time!r} is not hours:minutes:seconds, such as 12:00:00, or with days, 2-00:00:00")
        return time

    @field_validator("options", "srun_options")
    @classmethod
    def _check_options(cls, options: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        reserved = _RESERVED_OPTIONS if info.field_name == "options" else _RESERVED_SRUN_OPTIONS
        for option in options:
            name = option.partition("=")[0]
            if not re.fullmatch(r"--[a-z][a-z-]*", name):
                raise ValueError(f"{option!r} is not one long option; write --name or --name=value")
            if name in reserved:
                raise ValueError(f"cannot hold {name}: {reserved[name]}")
        return options

    @model_validator(mode="after")
    def _check_warning(self) -> Self:
        if self.time and (match := _TIME.fullmatch(self.time)):
            days, hours, minutes, seconds = map(int, match.groups("0"))
            if self.warning >= ((days * 24 + hours) * 60 + minutes) * 60 + seconds:
                raise ValueError(f"a warning {self.warning} s before a time of {self.time} leaves none to train")
        return self
