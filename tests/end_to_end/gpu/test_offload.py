"""Pinned memory, on one rank. tests/backend/test_offload.py has the other layouts."""

import torch

from megatron_grpo.config import parse_config
from megatron_grpo.kernels.transfers import host_buffers
from tests.support import oracle
from tests.support.gpu import DEVICE
from tests.support.layouts import ADAM, BUCKET_BYTES, STEPS, collect, credited_records, learners, on_device
from tests.support.recorded import merged, replay_config


def test_host_buffers_are_pinned_for_a_gpu_and_do_not_overlap():
    tensors = [torch.rand(shape, device=DEVICE).to(dtype) for shape, dtype in (((3,), torch.bfloat16), ((5, 7), float))]
    for _ in range(2):  # the second may get the addresses of the first, which must have been unpinned
        buffers = host_buffers(tensors)
        for buffer, tensor in zip(buffers, tensors, strict=True):
            buffer.copy_(tensor)
        assert [buffer.tolist() for buffer in buffers] == [tensor.tolist() for tensor in tensors]
        assert [buffer.is_pinned() for buffer in buffers] == [DEVICE == "cuda"] * 2
        del buffers, buffer


def test_training_goes_on_after_everything_has_left_the_device(tiny_model):
    config = merged(replay_config(tiny_model("qwen3"), optimizer=ADAM), {"model": {"dtype": "float32"}})
    weights = []
    with learners(parse_config(config).parallel) as build:
        for on_host, parked in ((False, False), (False, True), (True, True)):
            learner = build(merged(config, {"optimizer": {"offload": on_host}}))
            for step, records in enumerate(STEPS, 1):
                with learner.offloader.making_room(lambda parked=parked: not parked):
                    assert any(storage.nbytes() for storage in on_device(learner)) != parked
                learner.learn(step, credited_records(learner, records))
            weights.append({n: w.cpu() for n, w in collect(learner.policy.weights([0], BUCKET_BYTES)).items()})
    assert max(oracle.worst_error(each, weights[0])[0] for each in weights[1:]) < 1e-4  # a GPU adds with atomics
