"""`megatron-grpo eval`: a model or a checkpoint, through the configured engine, with no trainer."""

import argparse
import json

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import load_config
from megatron_grpo.errors import InputError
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
    if config.rollout.engine == "replay" or not (config.data.eval or config.data.eval_split):
        raise InputError("there is nothing to evaluate: it needs data.eval or data.eval_split, and an engine")

    from megatron_grpo.parallel.world import join_world
    from megatron_grpo.session.eval_job import evaluate_without_trainer

    with join_world(config.train.timeout) as world:
        results = evaluate_without_trainer(config, world, options.checkpoint)
        if world.rank == 0:
            for result in results:
                say(describe_evaluation(result))
                print(json.dumps({key: value for key, value in result.items() if key != "step" or options.checkpoint}))
