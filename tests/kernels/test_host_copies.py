"""Tensors that wait on the host. On a GPU, this checks the order of the streams too."""

import random
import weakref

import pytest
import torch

from megatron_grpo.kernels import host_copies
from megatron_grpo.kernels.host_copies import HostPool
from tests.support.gpu import DEVICE

BLOCK = 4096


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(host_copies, "BLOCK_BYTES", BLOCK)
    return HostPool(torch.device(DEVICE))


def test_copies_of_any_size_come_back_in_any_order_from_memory_that_is_reused(pool):
    draw, held, most = random.Random(0), [], 0
    for _ in range(300):
        if held and draw.random() < 0.5:
            copy, expected = held.pop(draw.randrange(len(held)))
            assert torch.equal(copy.fetch().cpu(), expected)
            assert torch.equal(copy.fetch().cpu(), expected)
            del copy
        else:
            dtype = draw.choice((torch.bfloat16, torch.float32, torch.int64))
            tensor = (100 * torch.randn(3, draw.choice((0, 1, 512, 999, 3000)), device=DEVICE)).to(dtype).T
            held.append((pool.store(tensor), tensor.cpu()))
            most = max(most, sum(-(-each.nbytes // BLOCK) * BLOCK for _, each in held))
        if held:
            draw.choice(held)[0].prefetch()
    assert pool.size == most


def test_few_tensors_wait_for_their_copies_and_none_after_settling(pool):
    copies, storages = [], []
    for value in range(8):
        tensor = torch.full((5000,), value, device=DEVICE)
        storages.append(weakref.ref(tensor.untyped_storage()))
        copies.append(pool.store(tensor))
    del tensor
    assert [each() is not None for each in storages] == [False] * 6 + [True] * 2
    pool.settle()
    assert all(each() is None for each in storages)
    assert [copy.fetch().unique().tolist() for copy in copies] == [[value] for value in range(8)]


def test_a_copy_waits_for_the_compute_before_it_and_a_reader_for_the_copy():
    """A GPU is far behind the host here, and each freed tensor's memory is taken again at once."""
    pool, side = HostPool(torch.device(DEVICE)), 4096 if DEVICE == "cuda" else 64
    identity, copies = torch.eye(side, device=DEVICE), []
    for value in range(6):
        copies.append(pool.store(torch.full_like(identity, value) @ identity))
        pool.settle()
        torch.full_like(identity, -1)
    sums = []
    while copies:
        copy = copies.pop()
        if copies:
            copies[-1].prefetch()
        sums.append((copy.fetch() @ identity).double().mean())
    assert torch.stack(sums).tolist() == [5, 4, 3, 2, 1, 0]
