"""The gated delta net against float64, token by token along each whole row."""

import inspect
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from megatron_grpo.kernels.delta import rule
from megatron_grpo.kernels.delta.convolution import convolve
from megatron_grpo.kernels.delta.net import DeltaInputs, forest_delta_net
from megatron_grpo.kernels.delta.segments import SegmentedForest
from tests.support.gpu import DEVICE
from tests.support.gpu.delta_net import (
    DTYPES,
    KERNELS,
    KEY_DIM,
    TREES,
    VALUE_DIM,
    arguments,
    assert_close,
    assert_matches,
    check_inference,
    forest,
    one_row,
)
from tests.support.gpu.host_reads import no_host_reads

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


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

    with mock.patch.object(rule, "_RECOMPUTED_FROM", 0):
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            forest_delta_net(DeltaInputs(*leaves, KEY_DIM), SegmentedForest.of(TREES, DEVICE), KERNELS)
        assert_matches(TREES, torch.float32)
    assert sum(kept.values()) < 3.5 * leaves[0].nbytes  # the inputs, the convolution's outputs, and the values


def test_the_convolution_sums_a_shared_token_s_gradient_in_float32():
    inputs = torch.full((1, 1), 16.0, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    taps = torch.ones(1, 1, dtype=torch.bfloat16, device=DEVICE)
    convolve(inputs, taps, torch.zeros(1, 1024, dtype=torch.int64, device=DEVICE)).sum().backward()
    assert inputs.grad.item() == 1024


def test_one_scan_for_each_depth_and_no_wait_for_the_device():
    parents = forest((-1, 200), *[(199, 3)] * 30, (200, 1))
    leaves, segmented = (
        [each.requires_grad_() for each in arguments(len(parents), torch.float32)],
        SegmentedForest.of(parents, DEVICE),
    )
    with mock.patch.object(rule, "scan", wraps=rule.scan) as scan, no_host_reads():
        forest_delta_net(DeltaInputs(*leaves, KEY_DIM), segmented, KERNELS)[0].sum().backward()
    scanned = [call.args[2] for call in scan.call_args_list]
    assert [(len(each.bounds) - 1, each.tokens) for each in scanned] == [(1, 200), (30, 88), (2, 3)]
    assert [each.schedule.tokens.shape for each in scanned] == [(4, 64), (30, 3), (2, 2)]


@pytest.mark.parametrize(
    ("parents", "places"), [([], None), ([0], None), ([-2], None), ([-1, 0], [1, 1]), ([-1], [0, 1])]
)
def test_what_is_no_forest_is_refused(parents, places):
    with pytest.raises(ValueError, match="must be"):
        SegmentedForest.of(np.array(parents), DEVICE, places and np.array(places))


@each_dtype
@pytest.mark.parametrize("width", [1, 4])
def test_sequences_go_on_from_their_memory(width, dtype):
    check_inference(dtype, width)
