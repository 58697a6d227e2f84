"""`megatron-grpo submit`: queue a run on SLURM."""

import argparse
import logging
import os
import shlex
import shutil
import subprocess

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.cli.fetch import fetch
from megatron_grpo.cli.slurm.job_files import require_files
from megatron_grpo.cli.slurm.sbatch_script import fill_script
from megatron_grpo.cli.slurm_job import job_folder
from megatron_grpo.config import load_config
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel.placement import place

logger = logging.getLogger(__name__)

# From a shell inside another job, that job's resources would reach this one's steps.
_RESOURCE_VARIABLES = ("SLURM_CPU", "SLURM_GPU", "SLURM_MEM", "SLURM_NTASKS", "SLURM_TRES")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the batch script, and submit nothing")
    parser.add_argument("--verify", action="store_true", help="run `verify --full` on the job's nodes, and not `train`")


def run(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    layout = place(config, config.slurm.nodes, config.slurm.gpus_per_node).layout
    require_files(config)
    script, folder = fill_script(config, options.verify), job_folder(config)
    if config.checkpoint.every is None and not options.verify:
        logger.warning("checkpoint.every is null, so a time limit or a preemption ends this job and loses its work")
    if options.dry_run:
        print(script, end="")
        if not folder.is_dir():
            logger.info("to sbatch this yourself, first make its log's folder: mkdir -p %s", shlex.quote(str(folder)))
        if config.slurm.offline:
            logger.info("to sbatch this yourself, first get its model and data with `megatron-grpo fetch`")
        return
    if not shutil.which("sbatch"):
        raise InputError("sbatch is not on PATH; submit from a SLURM login node, or print the script with --dry-run")
    if config.slurm.offline:
        fetch(config)
    try:
        folder.mkdir(parents=True, exist_ok=True)  # SLURM fails a job, without a word, if it cannot open the log
    except OSError as error:
        raise InputError(f"output_dir: cannot write to {config.output_dir}: {error.strerror}") from error
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_RESOURCE_VARIABLES)}
    answer = subprocess.run(
        ["sbatch", "--parsable"], input=script, env=environment, stdout=subprocess.PIPE, encoding="utf-8"
    )
    if answer.returncode:
        raise RunError("sbatch refused the job; its message above says why, and --dry-run prints the script")
    job = answer.stdout.strip().rpartition("\n")[2].partition(";")[0]  # a site's banner may come first
    logger.info("submitted job %s, %s; its files go to %s", job, layout, folder)
    print(job)
