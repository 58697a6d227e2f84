"""`megatron-grpo export`."""

import argparse
import math
from pathlib import Path

from megatron_grpo.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run's folder for its newest")
    parser.add_argument("destination", type=Path, help="a new or empty folder")
    parser.add_argument("--best", action="store_true", help="the run's best checkpoint, by checkpoint.best")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the run's")
    parser.add_argument("--shard-mib", type=float, default=1024, help="size of a shard, and so of the memory used")
    parser.add_argument("--adapter", action="store_true", help="with LoRA: a PEFT adapter, and not the merged model")
    parser.add_argument("--model", metavar="PATH", help="with LoRA: the base model; default: the run's model.path")


def run(options: argparse.Namespace) -> None:
    from megatron_grpo.checkpoint.export import export_checkpoint
    from megatron_grpo.checkpoint.weights import find_checkpoint

    if not 0 < options.shard_mib < math.inf:
        raise InputError(f"--shard-mib must be a number above 0, not {options.shard_mib}")
    shard_bytes = int(options.shard_mib * 2**20)
    folder = find_checkpoint(options.checkpoint, options.best)
    export_checkpoint(folder, options.destination, options.dtype, shard_bytes, options.adapter, options.model)
