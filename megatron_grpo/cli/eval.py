"""`megatron-grpo eval`: `model.path` with any `lora.path`, through the configured engine, with no trainer."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from megatron_grpo.cli.arguments import add_config_arguments
from megatron_grpo.config import Config, load_config
from megatron_grpo.config.training import ParallelConfig
from megatron_grpo.errors import InputError

if TYPE_CHECKING:
    import torch

    from megatron_grpo.models import ModelSource
    from megatron_grpo.parallel.ranks import Ranks
    from megatron_grpo.rollout.evaluation import TeacherGaps

add_arguments = add_config_arguments


def run(options: argparse.Namespace) -> None:
    config = load_config(options.config, options.overrides)
    if config.rollout.engine == "replay" or not (config.data.eval or config.data.eval_split):
        raise InputError("there is nothing to evaluate: it needs data.eval or data.eval_split, and an engine")
    # The run may be training meanwhile, and its servers read their weights from its folder.
    config = config.model_copy(update={"output_dir": config.output_dir / "eval", "parallel": ParallelConfig()})

    from megatron_grpo.models.source import resolve_dtype
    from megatron_grpo.parallel.layout import Layout
    from megatron_grpo.parallel.ranks import Ranks
    from megatron_grpo.parallel.world import join_world
    from megatron_grpo.rollout.evaluation import evaluate
    from megatron_grpo.rollout.groups import GroupRunner
    from megatron_grpo.rollout.serving import Serving, create_engine, remote_teacher
    from megatron_grpo.rollout.task import open_task
    from megatron_grpo.session.models import check_teacher_context, open_student, open_teacher
    from megatron_grpo.sync.folder import read_buckets
    from megatron_grpo.telemetry.progress import describe_evaluation

    with join_world(config.train.timeout) as world:
        ranks = Ranks(world, Layout(data=world.size))  # under torchrun, every rank takes a share of the prompts
        source, dtype = open_student(config, ranks, weights=True), resolve_dtype(config.model.dtype, world.device)
        teacher = open_teacher(config, source, ranks, weights=True)
        with ExitStack() as stack:
            task = stack.enter_context(open_task(config, source, ranks))
            check_teacher_context(teacher, task.max_tokens)
            remote = stack.enter_context(remote_teacher(config, source, task, ranks))
            whole = replace(source, adapter=None)  # to the engine, as it gets merged weights
            engine = create_engine(config, whole, dtype, task.max_tokens, ranks)
            serving = Serving(config, ranks, stack.enter_context(closing(engine)))
            serving.connect(
                lambda wanted, size, by_stage, form: (
                    read_buckets(source, dtype, world.device, size) if world.rank in wanted else iter(())
                )
            )
            gaps = stack.enter_context(_teaching(teacher, config, ranks, dtype)) if teacher else None
            results = evaluate(config, ranks, serving, GroupRunner(engine, task, config.seed, remote), 0, gaps)
        for result in results if ranks.is_first else ():
            print(describe_evaluation(result), file=sys.stderr)
            print(json.dumps({key: value for key, value in result.items() if key != "step"}))


@contextmanager
def _teaching(source: "ModelSource", config: Config, ranks: "Ranks", dtype: "torch.dtype") -> Iterator["TeacherGaps"]:
    """It is loaded anew for each set, and so is not on the device while a colocated server is awake."""
    from megatron_grpo.backend.groups import megatron_groups
    from megatron_grpo.learner.teacher import Teacher

    with megatron_groups(ranks, 1):
        yield lambda groups: Teacher(source, config, ranks, dtype).gaps(groups)
