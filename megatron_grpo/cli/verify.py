"""`megatron-grpo verify`."""

import argparse
import math
from typing import TYPE_CHECKING

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import Config, load_config
from megatron_grpo.errors import InputError
from megatron_grpo.launcher import launch

if TYPE_CHECKING:
    from megatron_grpo.parallel.world import World


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--full", action="store_true", help="use the real weights, instead of a shrunken random model")
    parser.add_argument("--tolerance", type=float, help="the largest relative error that passes; default: by dtype")


def run(options: argparse.Namespace) -> None:
    if options.tolerance is not None and not 0 < options.tolerance < math.inf:
        raise InputError(f"--tolerance must be a number above 0, not {options.tolerance}")

    def job(config: Config, world: "World") -> None:
        from megatron_grpo.verify.run import verify

        verify(config, world, options.full, options.tolerance)

    flags = ["--full"] if options.full else []
    if options.tolerance is not None:
        flags.append(f"--tolerance={options.tolerance}")
    launch(lambda: load_config(options.config, options.overrides), job, ["verify", *flags])
