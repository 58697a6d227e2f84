"""Attention against a dense float64 one. On CPU, a stand-in answers for torch's CUDA kernels."""

import random
from contextlib import nullcontext
from itertools import chain

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_grpo.batching.packing import TokenSplit, pack
from megatron_grpo.kernels.attention import forest_attention
from megatron_grpo.kernels.attention_cuda import varlen_attention
from megatron_grpo.kernels.spans import Span
from tests.gpu import DEVICE
from tests.gpu.host_reads import no_host_reads
from tests.gpu.varlen_stand_in import VarlenStandIn
from tests.layouts.driver import as_groups
from tests.recorded import cut, dialogues, forgetful
from tests.units.test_batching import groups_of, rows_of

DTYPES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
attend = forest_attention if DEVICE == "cuda" else varlen_attention


@pytest.fixture(autouse=True)
def operators():
    with nullcontext() if DEVICE == "cuda" else VarlenStandIn():
        yield


def packed(shape, rank=0, context=1, multiple=1):
    return pack(rows_of(groups_of(shape)), True, TokenSplit(rank, context, multiple)).spans


def projections(spans, heads, kv_heads, dim, dtype):
    """Views of one tensor, as Megatron's are."""
    keys = max(span.causal_keys.stop for span in spans)
    whole = torch.randn(keys, heads + 2 * kv_heads, dim, device=DEVICE).to(dtype)
    query, key, value = whole.split([heads, kv_heads, kv_heads], 1)
    return [tensor.detach().requires_grad_() for tensor in (query[: spans[-1].queries.stop], key, value)]


def dense(query, key, value, spans, scale, window=None, sinks=None):
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for span in spans:
        for row, own_key in zip(reversed(span.queries), reversed(span.causal_keys), strict=False):
            path = list(chain(*span.context, range(span.causal_keys.start, own_key + 1)))
            seen[row, path[-window:] if window else path] = True
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~seen.to(query.device), -torch.inf) * scale
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


def assert_matches(spans, heads, kv_heads, dim, dtype, window=None, sinks=False, attend=attend, device=DEVICE):
    inputs = projections(spans, heads, kv_heads, dim, dtype)
    inputs += [(2 * torch.randn(heads)).to(dtype)] if sinks else []
    inputs = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    scale = 0.8 * dim**-0.5  # not the default
    output = attend(*inputs[:3], spans, scale, window, *inputs[3:])
    expected = dense(*exact[:3], spans, scale, window, *exact[3:])
    assert output.dtype == dtype
    direction = torch.randn_like(output)
    ours = output, *torch.autograd.grad(output, inputs, direction)
    theirs = expected, *torch.autograd.grad(expected, exact, direction.double())
    for name, actual, wanted in zip(("output", "query", "key", "value", "sinks"), ours, theirs, strict=False):
        # With a single key, the gradients of the query and the key are 0, as a difference of two rounded sums.
        least = direction.norm() if window == 1 else 1
        slack = 3 if name == "sinks" else 1  # a few sums, whose terms cancel
        assert (actual - wanted).norm() <= slack * DTYPES[dtype] * max(wanted.norm(), least), name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("context", [1, 3])
def test_trees_that_fork_at_several_depths(context, dtype):
    rows = rows_of(as_groups(forgetful(cut(dialogues()))))
    for rank in range(context):
        spans = pack(rows, True, TokenSplit(rank, context)).spans
        assert max(len(span.context) for span in spans) > 1
        assert_matches(spans, 4, 2, 16, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(12))
def test_random_forests_on_every_context_rank(seed, dtype):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    longest = (4, 40, 700 if DEVICE == "cuda" else 60)[seed % 3]  # on a GPU, several of the kernels' tiles
    shape = [
        (draw.randint(1, longest), [draw.randint(1, longest) for _ in range(draw.randint(1, 4))])
        for _ in range(draw.randint(1, 3))
    ]
    heads, kv_heads, dim = ((4, 4, 8), (9, 3, 64), (4, 1, 128), (4, 2, 20))[seed % 4]
    context, multiple = draw.choice((1, 1, 2, 3)), draw.choice((1, 4))
    for rank in range(context):
        assert_matches(packed(shape, rank, context, multiple), heads, kv_heads, dim, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "spans",
    [packed([]), [Span(range(5), range(5)), Span(range(5, 140), range(5, 140))]],
    ids=["a-filler", "the-engine's-prompts"],
)
def test_forests_without_sharing(spans, dtype):
    assert_matches(spans, 4, 2, 16, dtype)


on_both_paths = pytest.mark.parametrize("path", [(attend, DEVICE), (forest_attention, "cpu")], ids=["varlen", "blocks"])


@on_both_paths
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("window", "sinks"), [(None, True), (1, True), (2, False), (7, True), (10_000, False)])
def test_windows_and_sinks_on_trees_that_fork_at_several_depths(window, sinks, dtype, path):
    torch.manual_seed(0)
    rows = rows_of(as_groups(forgetful(cut(dialogues()))))
    for rank, context in ((0, 1), (0, 2), (1, 2)):
        spans = pack(rows, True, TokenSplit(rank, context)).spans
        assert max(span.row_length() for span in spans) > 7
        assert_matches(spans, 4, 2, 16, dtype, window, sinks, *path)


@on_both_paths
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("window", "dim", "context"), [(5, 20, 1), (64, 256, 2), (100, 64, 3), (150, 8, 1)])
def test_windows_over_several_tiles(window, dim, context, dtype, path):
    torch.manual_seed(0)
    for rank in range(context):
        spans = packed([(70, [1, 140, 30]), (3, [65, 2])], rank, context, 4)
        assert_matches(spans, 4, 2, dim, dtype, window, window != 100, *path)


@on_both_paths
def test_a_window_spares_the_keys_that_it_hides(path):
    spans, keys = packed([(1000, [3] * 8)]), []

    class KeysRead(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "attention" in function.__name__:
                keys.append(args[1].numel() // 16)
            return function(*args, **(kwargs or {}))

    inputs = [tensor.to(path[1]) for tensor in projections(spans, 1, 1, 16, torch.bfloat16)]
    with KeysRead():
        path[0](*inputs, spans, 0.3, 10)
    assert 1000 < sum(keys) < 1300


def test_an_empty_window_is_refused():
    spans = packed([(3, [2])])
    with pytest.raises(ValueError, match="cannot be 0"):
        forest_attention(*projections(spans, 1, 1, 8, torch.float32), spans, 0.3, 0)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("window", [None, 4])
def test_one_call_whatever_the_number_of_sequences(window, dtype):
    def second_layer(completions):
        spans = packed([(9, [5] * completions)])
        inputs = projections(spans, 4, 2, 16, dtype)
        sinks = torch.zeros(4, device=DEVICE, requires_grad=True) if window else None
        attend(*inputs, spans, 0.3, window, sinks)
        with no_host_reads() if DEVICE == "cuda" else nullcontext(), Operations() as operations:
            attend(*inputs, spans, 0.3, window, sinks).sum().backward()
        return operations.names

    names = second_layer(2)
    assert names == second_layer(30)
    kernel = "efficient" if dtype == torch.float32 else "flash"
    assert [name for name in names if "attention" in name] == [
        f"_{kernel}_attention_{way}.default" for way in ("forward", "backward")
    ]


def test_copies_of_a_shared_prompt_are_not_kept_for_backward():
    spans = packed([(100, [2] * 16)])
    inputs, kept = projections(spans, 2, 2, 16, torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda packed: packed):
        attend(*inputs, spans, 0.3)
    assert max(kept) == inputs[0].numel()
