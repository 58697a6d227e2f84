"""What launch/slurm.sbatch cannot read by itself: the config. Only that script calls this.

python -m megatron_grpo.cli.slurm_job plan CONFIG [KEY=VALUE ...]
"""

import os
import sys
from pathlib import Path

from megatron_grpo.cli.rendezvous_timeout import rendezvous_seconds
from megatron_grpo.config import Config, dump_config, load_config
from megatron_grpo.errors import InputError, RunError, writing
from megatron_grpo.parallel.placement import place


def job_folder(config: Config) -> Path:
    """Holds each job's log and config."""
    return config.output_dir / "slurm"


def plan(source: str, *overrides: str) -> str:
    """Write the resolved config for the job's nodes, and return the four lines that the script reads."""
    if "SLURM_JOB_ID" not in os.environ:
        raise InputError("this script runs inside a SLURM job; start it with sbatch")
    config = load_config(source, overrides)
    nodes, gpus = int(os.environ["SLURM_JOB_NUM_NODES"]), int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if "gpus_per_node" in config.slurm.model_fields_set:  # a whole node comes with all its GPUs, whatever was asked
        gpus = min(gpus, config.slurm.gpus_per_node)
    at = place(config, nodes, gpus)
    path = job_folder(config) / f"{os.environ['SLURM_JOB_ID']}.yaml"
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dump_config(config), encoding="utf-8")
    saves = int(config.checkpoint.every is not None)
    counts = f"{at.trainer_nodes} {at.ranks_per_node} {at.servers_per_node} {at.gpus_per_server} {saves}"
    return f"{counts}\n{config.output_dir}\n{path}\n{rendezvous_seconds(config.train)}"


if __name__ == "__main__":
    try:
        if sys.argv[1:2] != ["plan"]:
            raise InputError("slurm_job takes only `plan`; replace your batch script with today's launch/slurm.sbatch")
        print(plan(*sys.argv[2:]))
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
