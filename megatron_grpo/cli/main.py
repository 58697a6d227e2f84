"""The `megatron-grpo` command. Each subcommand is a module here with `add_arguments` and `run`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel.spawn import RanksFailed
from megatron_grpo.telemetry.console import log_to_stderr

COMMANDS = {
    "train": "train a model, or resume a run",
    "check": "check a config, its data and its rewards, without loading weights",
    "verify": "prove on this cluster that the update equals that of plain transformers",
    "eval": "evaluate a model on a config's evaluation sets",
    "export": "turn a checkpoint into a Hugging Face folder",
    "report": "write one HTML page about one or more runs",
    "fetch": "download a config's model and data, for nodes with no network",
    "submit": "submit a run to SLURM",
    "serve": "start a vLLM server that a run can attach to",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(prog="megatron-grpo", description="GRPO on Megatron-Core.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {name: subparsers.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    name = parser.parse_args(arguments[:1]).command
    module = importlib.import_module(f"megatron_grpo.cli.{name}")
    module.add_arguments(commands[name])
    options = commands[name].parse_intermixed_args(arguments[1:])
    log_to_stderr()
    try:
        return module.run(options) or 0
    except RanksFailed as failure:
        return failure.code
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
