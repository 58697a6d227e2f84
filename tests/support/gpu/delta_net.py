"""The gated delta net in float64, token by token along each whole row."""

from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F

from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.kernels.delta.net import (
    DeltaInputs,
    DeltaState,
    continue_delta_net,
    forest_delta_net,
    step_delta_net_,
)
from megatron_grpo.kernels.delta.segments import SegmentedForest
from tests.support.gpu import DEVICE
from tests.support.gpu.host_reads import no_host_reads

DTYPES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
KERNELS = choose_kernels("torch", DEVICE, torch.float32)  # test_layer_kernels.py has the Triton ones
KEY_HEADS, KEY_DIM, VALUE_DIM = 2, 16, 32


def arguments(rows, dtype, width=4, shared=2, decay=0.02):
    """By default a state lasts for some hundred tokens, so that losing one shows."""
    torch.manual_seed(rows)
    channels = 2 * KEY_DIM + shared * VALUE_DIM
    inputs = torch.randn(rows, KEY_HEADS, channels + 3).to(DEVICE, dtype)[..., :channels]
    taps = (torch.randn(KEY_HEADS, channels, width) / 2).to(DEVICE, dtype)
    log_decay, strength = torch.rand(2, rows, KEY_HEADS, shared).to(DEVICE)
    return inputs, taps, -decay * log_decay, strength


def one_row(inputs, taps, log_decay, strength):
    """The outputs and the last state."""
    inputs, taps, log_decay, strength = (each.double() for each in (inputs, taps, log_decay, strength))
    shared = strength.shape[2]
    recent = F.pad(inputs, (0, 0, 0, 0, taps.shape[2] - 1, 0)).unfold(0, taps.shape[2], 1)
    query, key, value = F.silu((recent * taps).sum(3)).split([KEY_DIM, KEY_DIM, shared * VALUE_DIM], 2)
    query, key = ((x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt())[:, :, None, None] for x in (query, key))
    value = value.unflatten(2, (shared, 1, VALUE_DIM))
    decay, strength = log_decay.exp()[..., None, None], strength[..., None, None]
    state, outputs = inputs.new_zeros(KEY_HEADS, shared, KEY_DIM, VALUE_DIM), []
    for q, k, v, kept, beta in zip(query, key, value, decay, strength, strict=True):
        state = state * kept
        state = state + k.mT * (beta * (v - k @ state))
        outputs.append(q @ state)
    return torch.stack(outputs).view(len(inputs), -1, VALUE_DIM) / KEY_DIM**0.5, state.flatten(0, 1)


def each_row(inputs, taps, log_decay, strength, parents, places):
    output = inputs.new_zeros(len(inputs), strength[0].numel(), VALUE_DIM)
    for leaf in sorted(set(range(len(parents))) - set(parents)):
        path = [leaf]
        while parents[path[-1]] >= 0:
            path.append(parents[path[-1]])
        rows = torch.tensor(places[path[::-1]], device=DEVICE)
        output = output.index_copy(0, rows, one_row(inputs[rows], taps, log_decay[rows], strength[rows])[0])
    return output


def forest(*branches):
    """From each branch's parent token and length."""
    parents = []
    for parent, length in branches:
        parents += [parent, *range(len(parents), len(parents) + length - 1)]
    return np.array(parents)


def assert_close(actual, expected, dtype, name=""):
    assert actual.shape == expected.shape, name
    assert (actual - expected).norm() <= DTYPES[dtype] * expected.norm(), name


def assert_matches(parents, dtype, permuted=True, **options):
    places = np.random.default_rng(0).permutation(len(parents)) if permuted else np.arange(len(parents))
    leaves = [each.requires_grad_() for each in arguments(len(parents), dtype, **options)]
    exact = [each.detach().double().requires_grad_() for each in leaves]
    output, _ = forest_delta_net(
        DeltaInputs(*leaves, KEY_DIM), SegmentedForest.of(parents, DEVICE, places if permuted else None), KERNELS
    )
    expected = each_row(*exact, parents, places)
    assert output.dtype == dtype
    direction = torch.randn_like(output)
    ours = output, *torch.autograd.grad(output, leaves, direction)
    theirs = expected, *torch.autograd.grad(expected, exact, direction.double())
    for name, actual, wanted in zip(("output", "inputs", "taps", "decay", "strength"), ours, theirs, strict=True):
        assert_close(actual, wanted, dtype, name)


# A root of three chunks, forks one token apart, a fork in a branch, and a second tree.
TREES = forest((-1, 140), (130, 3), (131, 70), (131, 1), (143, 2), (-1, 2))


def check_inference(dtype, width):
    rounds = [(2, 70, 1), (1, 0, 130), (1, 1, 1), (66, 2, 3), (1, 1, 1), (1, 1, 1)]
    ends = np.cumsum([(0, 0, 0), *rounds], 0)
    inputs, taps, *gates = arguments(int(ends[-1].sum()), dtype, width)
    sequences = list(zip(*(each.split(ends[-1].tolist()) for each in (inputs, *gates)), strict=True))
    expected = [one_row(own, taps, *rest) for own, *rest in sequences]
    state = DeltaState(
        inputs.new_zeros(3, width - 1, *inputs.shape[1:]), torch.zeros(3, 4, KEY_DIM, VALUE_DIM, device=DEVICE)
    )
    for lengths, (starts, stops) in zip(rounds, pairwise(ends), strict=True):
        parts = list(map(slice, starts, stops))
        new, *rest = (
            torch.cat([each[part] for each, part in zip(kind, parts, strict=True)])
            for kind in zip(*sequences, strict=True)
        )
        if lengths == (1, 1, 1):
            state = DeltaState(
                *(torch.stack([each, each], 1)[:, 0] for each in state)
            )  # as one layer's part of a cache
            with no_host_reads():
                output = step_delta_net_(
                    DeltaInputs(new, taps, *rest, KEY_DIM), state, torch.arange(len(new), device=DEVICE), KERNELS
                )
        else:
            before, copies = state, [each.clone() for each in state]
            with no_host_reads() if dtype == torch.float32 else nullcontext():  # Triton's autotuner waits, once
                output, state = continue_delta_net(DeltaInputs(new, taps, *rest, KEY_DIM), lengths, before, KERNELS)
            assert all(map(torch.equal, before, copies))
        assert (output.dtype, state.inputs.dtype, state.matrices.dtype) == (dtype, dtype, torch.float32)
        assert_close(output, torch.cat([each[part] for (each, _), part in zip(expected, parts, strict=True)]), dtype)
    assert_close(state.matrices, torch.stack([state for _, state in expected]), dtype)
