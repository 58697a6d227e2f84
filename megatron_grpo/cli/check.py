"""`megatron-grpo check CONFIG`: everything that can go wrong before step 1, without loading weights."""

import argparse
import io
import os
import sys

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import load_config
from megatron_grpo.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=int, metavar="RANKS", help="plan for this many ranks, or GPUs with vLLM's")
    parser.add_argument("--gpu-gib", type=float, metavar="GIB", help="compare the memory plan with GPUs of this size")


def run(options: argparse.Namespace) -> None:
    for flag, value in (("--world-size", options.world_size), ("--gpu-gib", options.gpu_gib)):
        if value is not None and not value > 0:
            raise InputError(f"{flag} must be above 0, not {value}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may not fit the terminal's encoding
    config = load_config(options.config, options.overrides)
    existing = next(path for path in (config.output_dir, *config.output_dir.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"output_dir: {existing} is not a folder that can be written to")

    from megatron_grpo.check.run import check  # it brings torch, so a mistake above is reported without that wait

    check(config, options.world_size, options.gpu_gib)
