"""What the tests of whole models share."""

import pytest

from megatron_grpo.config import parse_config
from megatron_grpo.parallel.layout import Layout
from tests.support import oracle
from tests.support.gpu import DEVICE
from tests.support.layouts import BUCKET_BYTES, collect, credited_records, learners
from tests.support.ranks import run_ranks
from tests.support.recorded import skewed_records

# By name, so that Triton kernels that cannot launch are a failure and not a fall-back.
KERNELS = {"train": {"kernels": "triton" if DEVICE == "cuda" else "torch", "micro_batch_tokens": 60}}

one_gpu_is_too_few = pytest.mark.skipif(DEVICE == "cuda", reason="each rank would need a GPU")


def launch(ranks, function, *args):
    """Each rank's result. One rank runs here, because CUDA does not survive the fork that starts several."""
    return [function(*args)] if ranks == 1 else run_ranks(ranks, function, *args)


def assert_gradients_match(config, limit=1e-4):
    ranks = Layout.resolve(parse_config(config).parallel).world_size
    model = oracle.load(config["model"]["path"])
    ((_, expected),) = oracle.train_step(model, None, skewed_records(), config.get("algorithm", {}))
    error, name = oracle.worst_error(launch(ranks, gradients_of, config)[0], expected)
    assert error < limit, name


def gradients_of(config):
    with learners(parse_config(config).parallel) as build:
        learner = build(config)
        assert learner.policy.ranks.device.type == DEVICE
        (part,) = learner.prepare(credited_records(learner, skewed_records()))
        learner.backward(part)
        return {name: tensor.cpu() for name, tensor in collect(learner.policy.gradients([0], BUCKET_BYTES)).items()}
