"""The gated delta net against float64, token by token along each whole row."""

import inspect
import random
from contextlib import nullcontext
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from megatron_grpo.kernels import delta_rule
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.kernels.convolution import convolve
from megatron_grpo.kernels.delta_net import Memory, continue_delta_net, forest_delta_net, step_delta_net_
from megatron_grpo.kernels.lineage import Lineage
from tests.gpu import DEVICE
from tests.gpu.host_reads import no_host_reads

DTYPES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}
KERNELS = choose_kernels("torch", DEVICE, torch.float32)  # test_layer_kernels.py has the Triton ones
KEY_HEADS, KEY_DIM, VALUE_DIM = 2, 16, 32
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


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


def random_forest(seed):
    """Half the branches leave within the convolution's width of the last one that did."""
    draw = random.Random(seed)
    branches = [(-1, draw.choice((5, 70)))]
    for _ in range(6):
        total = sum(length for _, length in branches)
        near = branches[-1][0] + draw.randint(0, 2), total - branches[-1][1]
        parent = draw.choice((*near, draw.randrange(total), draw.randrange(-1, 3)))
        branches.append((min(parent, total - 1), draw.choice((1, 2, 3, 9, 66))))
    return forest(*branches)


def assert_close(actual, expected, dtype, name=""):
    assert actual.shape == expected.shape, name
    assert (actual - expected).norm() <= DTYPES[dtype] * expected.norm(), name


def assert_matches(parents, dtype, permuted=True, **options):
    places = np.random.default_rng(0).permutation(len(parents)) if permuted else np.arange(len(parents))
    leaves = [each.requires_grad_() for each in arguments(len(parents), dtype, **options)]
    exact = [each.detach().double().requires_grad_() for each in leaves]
    output = forest_delta_net(*leaves, KEY_DIM, Lineage.of(parents, DEVICE, places if permuted else None), KERNELS)
    expected = each_row(*exact, parents, places)
    assert output.dtype == dtype
    direction = torch.randn_like(output)
    ours = output, *torch.autograd.grad(output, leaves, direction)
    theirs = expected, *torch.autograd.grad(expected, exact, direction.double())
    for name, actual, wanted in zip(("output", "inputs", "taps", "decay", "strength"), ours, theirs, strict=True):
        assert_close(actual, wanted, dtype, name)


# A root of three chunks, forks one token apart, a fork in a branch, and a second tree.
TREES = forest((-1, 140), (130, 3), (131, 70), (131, 1), (143, 2), (-1, 2))


def test_the_reference_is_that_of_transformers():
    inputs, taps, log_decay, strength = (each.cpu() for each in arguments(9, torch.float32))
    mixed = F.conv1d(inputs.flatten(1).T, taps.flatten(0, 1)[:, None], padding=3, groups=taps[..., 0].numel())
    query, key, value = F.silu(mixed[:, :9].T).view(1, *inputs.shape).split([KEY_DIM, KEY_DIM, 2 * VALUE_DIM], 3)
    theirs = inspect.unwrap(modeling_qwen3_5.torch_recurrent_gated_delta_rule)(
        *(each.repeat_interleave(2, 2) for each in (query, key)),
        value.reshape(1, 9, -1, VALUE_DIM),
        *(each.view(1, 9, -1) for each in (log_decay, strength)),
        initial_state=None,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    for ours, expected in zip(one_row(inputs, taps, log_decay, strength), theirs, strict=True):
        assert_close(ours, expected[0], torch.float32)


@each_dtype
@pytest.mark.parametrize("seed", range(4))
def test_random_forests(seed, dtype):
    assert_matches(random_forest(seed), dtype, permuted=seed > 0, width=(4, 4, 2, 1)[seed], shared=(2, 1, 3, 2)[seed])


@pytest.mark.parametrize("parents", [[-1], [-1, -1, 0, 1, 2, 3, 2, 5, 4, 6, 7]], ids=["one-token", "interleaved-rows"])
def test_small_forests(parents):
    assert_matches(np.array(parents), torch.float32)


def test_decays_whose_inverse_would_overflow():
    assert_matches(forest((-1, 70), (65, 5)), torch.float32, decay=30)


def test_a_large_scan_keeps_only_its_inputs():
    leaves, kept = [each.requires_grad_() for each in arguments(len(TREES), torch.float32)], {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with mock.patch.object(delta_rule, "_RECOMPUTED_FROM", 0):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            forest_delta_net(*leaves, KEY_DIM, Lineage.of(TREES, DEVICE), KERNELS)
        assert_matches(TREES, torch.float32)
    assert sum(kept.values()) < 3.5 * leaves[0].nbytes  # the inputs, the convolution's outputs, and the values


def test_the_convolution_sums_a_shared_token_s_gradient_in_float32():
    inputs = torch.full((1, 1), 16.0, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    taps = torch.ones(1, 1, dtype=torch.bfloat16, device=DEVICE)
    convolve(inputs, taps, torch.zeros(1, 1024, dtype=torch.int64, device=DEVICE)).sum().backward()
    assert inputs.grad.item() == 1024


def test_one_scan_for_each_depth_and_no_wait_for_the_device():
    parents = forest((-1, 200), *[(199, 3)] * 30, (200, 1))
    leaves, lineage = (
        [each.requires_grad_() for each in arguments(len(parents), torch.float32)],
        Lineage.of(parents, DEVICE),
    )
    with mock.patch.object(delta_rule, "scan", wraps=delta_rule.scan) as scan, no_host_reads():
        forest_delta_net(*leaves, KEY_DIM, lineage, KERNELS).sum().backward()
    scanned = [call.args[2] for call in scan.call_args_list]
    assert [(len(each), each.tokens) for each in scanned] == [(1, 200), (30, 88), (2, 3)]
    assert [each.steps.tokens.shape for each in scanned] == [(4, 64), (30, 3), (2, 2)]


@pytest.mark.parametrize(
    ("parents", "places"), [([], None), ([0], None), ([-2], None), ([-1, 0], [1, 1]), ([-1], [0, 1])]
)
def test_what_is_no_forest_is_refused(parents, places):
    with pytest.raises(ValueError, match="must be"):
        Lineage.of(np.array(parents), DEVICE, places and np.array(places))


def check_inference(dtype, width):
    rounds = [(2, 70, 1), (1, 0, 130), (1, 1, 1), (66, 2, 3), (1, 1, 1), (1, 1, 1)]
    ends = np.cumsum([(0, 0, 0), *rounds], 0)
    inputs, taps, *gates = arguments(int(ends[-1].sum()), dtype, width)
    sequences = list(zip(*(each.split(ends[-1].tolist()) for each in (inputs, *gates)), strict=True))
    expected = [one_row(own, taps, *rest) for own, *rest in sequences]
    memory = Memory(
        inputs.new_zeros(3, width - 1, *inputs.shape[1:]), torch.zeros(3, 4, KEY_DIM, VALUE_DIM, device=DEVICE)
    )
    for lengths, (starts, stops) in zip(rounds, pairwise(ends), strict=True):
        parts = list(map(slice, starts, stops))
        new, *rest = (
            torch.cat([each[part] for each, part in zip(kind, parts, strict=True)])
            for kind in zip(*sequences, strict=True)
        )
        if lengths == (1, 1, 1):
            memory = Memory(*(torch.stack([each, each], 1)[:, 0] for each in memory))  # as one layer's part of a cache
            with no_host_reads():
                output = step_delta_net_(
                    new, taps, *rest, KEY_DIM, memory, torch.arange(len(new), device=DEVICE), KERNELS
                )
        else:
            before, copies = memory, [each.clone() for each in memory]
            with no_host_reads() if dtype == torch.float32 else nullcontext():  # Triton's autotuner waits, once
                output, memory = continue_delta_net(new, taps, *rest, KEY_DIM, lengths, before, KERNELS)
            assert all(map(torch.equal, before, copies))
        assert (output.dtype, memory.inputs.dtype, memory.state.dtype) == (dtype, dtype, torch.float32)
        assert_close(output, torch.cat([each[part] for (each, _), part in zip(expected, parts, strict=True)]), dtype)
    assert_close(memory.state, torch.stack([state for _, state in expected]), dtype)


@each_dtype
@pytest.mark.parametrize("width", [1, 4])
def test_sequences_go_on_from_their_memory(width, dtype):
    check_inference(dtype, width)
