"""Run the real learner on ranks, many cases in each launch, and bring back what it computed."""

import functools
import json
from contextlib import contextmanager

import pytest

from megatron_grpo.backend.groups import megatron_groups
from megatron_grpo.config import parse_config
from megatron_grpo.credit.assignment import assign_credit
from megatron_grpo.learner.dealing import distribute_groups
from megatron_grpo.learner.learner import Learner
from megatron_grpo.models.source import resolve_dtype
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.parallel.world import join_world
from megatron_grpo.rollout.files import parse_line, to_groups
from megatron_grpo.session.models import open_frozen, open_policy
from tests.support import oracle
from tests.support.ranks import run_ranks
from tests.support.recorded import cut, dialogues, forgetful, skewed_records

STEPS = [skewed_records(step) for step in (1, 2, 3)]
ADAM = {
    "lr": 1e-2,
    "eps": 1e-4,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
}  # an eps that keeps rounding from flipping signs

LIMIT = 1e-5
RECORDS = skewed_records() + [row | {"group": 4 + row["group"]} for row in forgetful(cut(dialogues(groups=2)))]
REDUCTIONS = ["token_mean", "sequence_mean", "constant", "prompt_mean", "micro_batch_mean"]

BUCKET_BYTES = 30_000  # several buckets, and the embedding is larger than one


def as_groups(records):
    return list(to_groups(parse_line(json.dumps(record).encode(), "test") for record in records).values())


def credited(learner, groups):
    rollouts = distribute_groups(groups, learner.config, learner.policy.ranks)
    return assign_credit(rollouts, learner.config, learner.frozen)


def credited_records(learner, records):
    return credited(learner, as_groups(records))


def collect(buckets):
    return {name: tensor.clone() for bucket in buckets for name, tensor in bucket.tensors().items()}


def on_device(learner):
    """The storages that training keeps between steps."""
    return [*learner.offloader.gradient_storages(), *learner.offloader.state_storages()]


@contextmanager
def learners(parallel):
    """Yields a function that builds a learner from a config with this layout."""
    with join_world() as world:
        ranks = Ranks(world, Layout.resolve(parallel, world.size))

        def build(values):
            config = parse_config(values)
            dtype = resolve_dtype(config.model.dtype, ranks.device)
            source = open_policy(config, None, weights=True)
            return Learner(config, source, ranks, dtype, open_frozen(config, source, None, weights=True))

        with megatron_groups(ranks, parallel.virtual_pipeline):
            yield build


def on_layout(config, function, *args):
    """`function(build, *args)` on each rank of the config's layout."""
    parallel = parse_config(config).parallel
    return run_ranks(Layout.resolve(parallel).world_size, _with_learners, parallel, function, args)


def train_steps(configs, steps):
    """For each config, all of one layout: each step's metrics, each update's gradients, and the last weights."""
    return on_layout(configs[0], _train_steps, configs, steps)[0]


def train_cases(cases):
    """As `train_steps`, for one step of each (config, records)."""
    return on_layout(cases[0][0], _train_cases, cases)[0]


def _train_cases(build, cases):
    return [_train(build(config), [records]) for config, records in cases]


def _with_learners(parallel, function, args):
    with learners(parallel) as build:
        return function(build, *args)


def _train_steps(build, configs, steps):
    return [_train(build(config), steps) for config in configs]


def _train(learner, steps):
    gradients, policy, apply = [], learner.policy, learner.policy.step

    def record_then_apply(*args):
        gradients.append(collect(policy.gradients([0], BUCKET_BYTES)))
        apply(*args)

    policy.step = record_then_apply
    metrics = [
        learner.learn(number, credited_records(learner, records)).metrics for number, records in enumerate(steps, 1)
    ]
    return {"metrics": metrics, "gradients": gradients, "weights": collect(policy.weights([0], BUCKET_BYTES))}


def named(value):
    if isinstance(value, dict):
        return (
            "-".join(named(item) if isinstance(item, dict) else f"{key}={item}" for key, item in value.items()) or "1"
        )
    return None


@functools.cache
def expected(folder, **algorithm):
    return oracle.train_step(oracle.load(folder), None, RECORDS, algorithm)[0]


def assert_matches(configs, records=RECORDS):
    for config, result in zip(configs, train_steps(configs, [records]), strict=True):
        folder, algorithm = config["model"]["path"], config.get("algorithm", {})
        loss, gradients = (
            expected(folder, **algorithm)
            if records is RECORDS
            else oracle.train_step(oracle.load(folder), None, records, algorithm)[0]
        )
        error, name = oracle.worst_error(result["gradients"][0], gradients)
        assert error < LIMIT, (name, config)
        norm = sum(gradient.square().sum() for gradient in gradients.values()).sqrt().item()
        assert result["metrics"][0]["grad_norm"] == pytest.approx(norm, rel=LIMIT), config
        assert result["metrics"][0]["loss"] == pytest.approx(loss, rel=LIMIT, abs=1e-6), config


OVERLAPPED = {"overlap_grad_reduce": True, "overlap_param_gather": True}
