"""`megatron-grpo eval`: a model or a checkpoint, through the configured engine, with no trainer."""

import argparse
import json
import os

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import load_config
from megatron_grpo.launcher import evaluate
from megatron_grpo.parallel.environment import is_rank
from megatron_grpo.telemetry.console import say
from megatron_grpo.telemetry.progress import describe_evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--checkpoint",
        metavar="PATH|best|latest",
        help="evaluate this checkpoint of a run that began with model.path; best and latest are output_dir's",
    )


def run(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    results = evaluate(config, checkpoint=options.checkpoint)
    for result in results if os.environ.get("RANK", "0") == "0" or not is_rank() else ():
        say(describe_evaluation(result))
        print(json.dumps({key: value for key, value in result.items() if key != "step" or options.checkpoint}))
