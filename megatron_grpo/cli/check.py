"""`megatron-grpo check CONFIG`: everything that can go wrong before step 1, without loading weights."""

import argparse
import io
import os
import sys
import tempfile
from contextlib import suppress

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import Config, load_config
from megatron_grpo.errors import InputError

# What the schema asks of every run, and a plan does not read.
_ANY_TASK = ["output_dir=runs/unused", "data.train=generated:addition", "rewards=[{function: exact_match}]"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=int, metavar="RANKS", help="plan for this many ranks, or GPUs with vLLM's")
    parser.add_argument("--gpu-gib", type=float, metavar="GIB", help="compare the memory plan with GPUs of this size")
    parser.add_argument(
        "--episode-tokens",
        type=int,
        metavar="TOKENS",
        help="only plan, for episodes so long, and read no data; model.path=NAME may then stand in for CONFIG",
    )


def run(options: argparse.Namespace) -> None:
    for flag, value, bound in (
        ("--world-size", options.world_size, 0),
        ("--gpu-gib", options.gpu_gib, 0),
        ("--episode-tokens", options.episode_tokens, 1),
    ):
        if value is not None and not value > bound:
            raise InputError(f"{flag} must be above {bound}, not {value}")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a prompt may not fit the terminal's encoding
    config = _load(options.config, options.overrides, only_plans=bool(options.episode_tokens))

    # It brings torch, so a mistake above is reported without that wait.
    from megatron_grpo.check.run import check, check_episodes

    if options.episode_tokens:
        check_episodes(config, options.episode_tokens, options.world_size, options.gpu_gib)
    else:
        check(config, options.world_size, options.gpu_gib)


def _load(source: str, overrides: list[str], only_plans: bool) -> Config:
    if "=" in source and not os.path.exists(source):
        if not only_plans:
            raise InputError(f"{source} is not a config; to plan for a model alone, give --episode-tokens too")
        with tempfile.NamedTemporaryFile("w", suffix=".yaml") as defaults:
            print("{}", file=defaults, flush=True)
            try:
                return load_config(defaults.name, [*_ANY_TASK, source, *overrides])
            except InputError as error:
                raise InputError(str(error).replace(f"{defaults.name}: ", "")) from None
    if only_plans:
        try:
            return load_config(source, overrides)
        except InputError:
            with suppress(InputError):
                return load_config(source, [*_ANY_TASK, *overrides])
            raise
    config = load_config(source, overrides)
    existing = next(path for path in (config.output_dir, *config.output_dir.parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"output_dir: {existing} is not a folder that can be written to")
    return config
