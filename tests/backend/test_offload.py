"""State that moves to the host, for a colocated engine or for good, leaves the updates as they are."""

from unittest import mock

import pytest
import torch

from megatron_grpo.backend import host_adam, offload, optimizer
from megatron_grpo.config.sections.vllm import VllmConfig
from tests.support import oracle
from tests.support.layouts import (
    ADAM,
    BUCKET_BYTES,
    OVERLAPPED,
    STEPS,
    collect,
    credited_records,
    named,
    on_device,
    on_layout,
)
from tests.support.recorded import merged, replay_config


def _bytes(storages):
    return sum(storage.nbytes() for storage in storages)


def _train_beside_an_engine(build, config, share_left):
    """The engine has room once the trainer holds no more than this share of its bytes."""
    learner, held = build(config), []
    offloader = learner.offloader
    with mock.patch.object(offload, "host_buffers", wraps=offload.host_buffers) as pinned:
        for step, records in enumerate(STEPS, 1):
            limit = share_left * _bytes(on_device(learner))
            with offloader.making_room(lambda limit=limit: _bytes(on_device(learner)) <= limit):
                held.append((_bytes(offloader.gradient_storages()) > 0, _bytes(offloader.state_storages()) > 0))
            learner.learn(step, credited_records(learner, records))
    return collect(learner.policy.weights([0], BUCKET_BYTES)), set(held), pinned.call_count


def _train_beside_engines(build, config):
    return [_train_beside_an_engine(build, config, share) for share in (1.0, 0.9, 0.0)]


@pytest.mark.parametrize(("dtype", "on_host"), [("float32", False), ("bfloat16", False), ("bfloat16", True)])
def test_a_colocated_trainer_gives_up_no_more_than_it_must(tiny_model, dtype, on_host):
    config = replay_config(tiny_model("qwen3"), parallel={"data": 2}, optimizer=ADAM, algorithm={"kl_coef": 0.1})
    config = merged(config, {"model": {"dtype": dtype}, "optimizer": {"offload": on_host}})
    weights, held, pinnings = zip(*on_layout(config, _train_beside_engines, config)[0], strict=True)
    assert held == ({(True, True)}, {(False, True)}, {(False, False)})  # (gradients, all else)
    assert pinnings == (0, 0, 1 if on_host else 2)  # once more when Adam's moments appear, and not for the third step
    assert [oracle.worst_error(each, weights[0])[0] for each in weights[1:]] == [0, 0]


@pytest.mark.parametrize(
    ("settings", "room"),
    [
        ({}, True),
        ({"memory_share": 0.7}, False),
        ({"urls": ["http://127.0.0.1:8000"]}, False),
        ({"urls": ["http://127.0.0.1:8000"], "memory_share": 0.4}, True),
        ({"extra_args": ["--gpu-memory-utilization=0.9"]}, False),
    ],
)
def test_a_server_of_unknown_size_gets_the_whole_device(settings, room):
    with mock.patch.object(torch.cuda, "mem_get_info", return_value=(48, 80)):
        assert offload.has_room(torch.device("cuda"), VllmConfig(colocate=True, **settings).expected_share) == room


def _train_with_the_optimizer_on_each_side(build, config):
    host_adam._BLOCK = 192
    results = []
    for on_host in (False, True):
        learner = build(merged(config, {"optimizer": {"offload": on_host}}))
        for step, records in enumerate(STEPS, 1):
            learner.learn(step, credited_records(learner, records))
        results.append((collect(learner.policy.weights([0], BUCKET_BYTES)), _bytes(on_device(learner))))
    return results, sum(parameter.numel() for parameter in learner.policy.parameters.values())


@pytest.mark.parametrize(
    ("family", "dtype", "parallel"),
    [
        ("qwen2", "float32", {"data": 2}),
        ("qwen3", "bfloat16", {}),
        ("qwen3_moe", "bfloat16", {"expert": 2, **OVERLAPPED}),
    ],
    ids=named,
)
def test_an_optimizer_on_the_host_takes_the_same_steps(tiny_model, family, dtype, parallel):
    config = replay_config(tiny_model(family), parallel=parallel, optimizer=ADAM)
    config["model"]["dtype"] = dtype
    ((plain, _), (moved, held)), parameters = on_layout(config, _train_with_the_optimizer_on_each_side, config)[0]
    assert oracle.worst_error(moved, plain)[0] == 0
    assert held / parameters == pytest.approx(8 if dtype == "float32" else 6, rel=0.05)  # weights and gradients


def _gradient_bytes_while_masters_leave(build, config):
    wrapped, seen = [], []

    def remember(settings, modules, **options):
        wrapped.extend(modules)
        return build_optimizer(settings, modules, **options)

    def measure(masters):
        seen.extend(p.main_grad.untyped_storage().nbytes() for module in wrapped for p in module.parameters())
        return host_adam.move_to_host(masters)

    build_optimizer = optimizer.get_megatron_optimizer
    with mock.patch.multiple(optimizer, get_megatron_optimizer=remember, move_to_host=measure):
        build(config)
    return set(seen)


def test_master_weights_and_gradients_never_share_the_device(tiny_model):
    config = merged(replay_config(tiny_model(), optimizer={"offload": True}), {"model": {"dtype": "bfloat16"}})
    assert on_layout(config, _gradient_bytes_while_masters_leave, config) == [{0}]
