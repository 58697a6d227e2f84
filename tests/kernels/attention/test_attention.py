"""Attention against a dense float64 one: in plain torch, and in Triton, which its interpreter runs without a GPU."""

import random
from contextlib import nullcontext
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_grpo.batching.packing import TokenSplit, pack
from megatron_grpo.kernels.attention import forest, paths
from megatron_grpo.kernels.attention.paths import Paths, Span
from megatron_grpo.kernels.attention.shared_reads import KeyReads, SharingLimits, find_shared_prefixes, list_items
from megatron_grpo.kernels.choice import choose_kernels
from tests.support.gpu import DEVICE
from tests.support.gpu.host_reads import no_host_reads
from tests.support.layouts import as_groups
from tests.support.plans import groups_of, rows_of
from tests.support.recorded import cut, dialogues, forgetful

DTYPES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
both_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
on_triton = pytest.param("triton", marks=pytest.mark.triton)


@pytest.fixture(params=["torch", *["unfused"] * (DEVICE == "cpu"), on_triton])
def kernels(request, monkeypatch):
    """`unfused` is what a GPU without Triton runs. Stretches and items are short, so that small rows have several."""
    torch.manual_seed(0)
    if request.param == "unfused":
        monkeypatch.setattr(forest, "_is_fused", lambda query: False)
    if request.param == "triton":
        monkeypatch.setattr("megatron_grpo.kernels.attention.triton_forward.STRETCH", 128)
        monkeypatch.setattr(paths, "_MOST_READERS", 100)
    return choose_kernels("triton" if request.param == "triton" else "torch", DEVICE, torch.float32)


def packed(shape, rank=0, context=1, multiple=1):
    return pack(rows_of(groups_of(shape)), True, TokenSplit(rank, context, multiple)).spans


def projections(spans, heads, kv_heads, dim, dtype, blocks=()):
    """The queries, and the keys beside the values."""
    keys = max(each.stop for each in (*blocks, *(span.causal_keys for span in spans)))
    shapes = (spans[-1].queries.stop, heads, dim), (keys, 2 * kv_heads, dim)
    return [torch.randn(shape, device=DEVICE).to(dtype).requires_grad_() for shape in shapes]


def dense(query, entries, spans, scale, window=None, sinks=None, blocks=()):
    key, value = entries.chunk(2, 1)
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for span in spans:
        for row, own_key in zip(reversed(span.queries), reversed(span.causal_keys), strict=False):
            path = list(chain(*span.context, range(span.causal_keys.start, own_key + 1)))
            seen[row, path[-window:] if window else path] = True
            for block in blocks:
                seen[row, own_key : block.stop] |= own_key in block
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~seen.to(query.device), -torch.inf) * scale
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(key)], value)


def assert_matches(kernels, spans, heads, kv_heads, dim, dtype, window=None, sinks=False, blocks=()):
    inputs = projections(spans, heads, kv_heads, dim, dtype, blocks)
    inputs += [(2 * torch.randn(heads)).to(DEVICE, dtype).requires_grad_()] if sinks else []
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    scale = 0.8 * dim**-0.5  # not the default
    output = kernels.attend(*inputs[:2], Paths(spans, torch.device(DEVICE), None, blocks), scale, window, *inputs[2:])
    expected = dense(*exact[:2], spans, scale, window, *exact[2:], blocks=blocks)
    assert output.dtype == dtype
    direction = torch.randn_like(output)
    ours, theirs = (
        (result, query, *entries.chunk(2, 1), *rest)
        for result, leaves in ((output, inputs), (expected, exact))
        for query, entries, *rest in [torch.autograd.grad(result, leaves, direction.to(result.dtype))]
    )
    for name, actual, wanted in zip(("output", "query", "key", "value", "sinks"), ours, theirs, strict=False):
        # With a single key, the gradients of the query and the key are 0, as a difference of two rounded sums.
        least = direction.norm() if window == 1 else 1
        slack = 3 if name == "sinks" else 1  # a few sums, whose terms cancel
        slack *= 2 if kernels.description.endswith("interpreted") else 1  # it truncates where a GPU rounds
        assert (actual - wanted).norm() <= slack * DTYPES[dtype] * max(wanted.norm(), least), name


def dtype_for(number):
    """The interpreter is slow, so there the cases take the two in turn."""
    return list(DTYPES) if DEVICE == "cuda" else [list(DTYPES)[number % 2]]


@pytest.mark.parametrize(
    ("seed", "dtype"), [(seed, each) for seed in range(9) for each in dtype_for(seed // 4)], ids=str
)
def test_random_forests_on_every_context_rank(kernels, seed, dtype):
    draw = random.Random(seed)
    longest = (4, 30, 700 if DEVICE == "cuda" else 50)[seed % 3]
    shape = [
        (draw.randint(1, longest), [draw.randint(1, longest) for _ in range(draw.randint(1, 4))])
        for _ in range(draw.randint(1, 3))
    ]
    heads, kv_heads, dim = ((2, 2, 8), (6, 2, 64), (4, 1, 128), (20, 1, 20))[seed % 4]
    context, multiple = draw.choice((1, 1, 2, 3)), draw.choice((1, 4))
    for rank in range(context):
        assert_matches(kernels, packed(shape, rank, context, multiple), heads, kv_heads, dim, dtype)


@both_dtypes
def test_heads_of_512(kernels, dtype):
    assert_matches(kernels, packed([(40, [3, 20])]), 8, 1, 512, dtype)


@pytest.mark.parametrize(("window", "dtype"), [(w, d) for n, w in enumerate((None, 9)) for d in dtype_for(n)], ids=str)
def test_rows_that_leave_a_held_prefix_at_several_places(kernels, window, dtype):
    """The first 150 keys have no queries here, and the last ten of those no reader."""
    leaving = [(20, range(150, 153)), (140, range(153, 190)), (70, range(190, 195))]
    spans = [Span(range(own.start - 150, own.stop - 150), own, (range(held),)) for held, own in leaving]
    assert_matches(kernels, spans, 2, 1, 16, dtype, window)


@both_dtypes
def test_a_filler(kernels, dtype):
    assert_matches(kernels, packed([]), 4, 2, 16, dtype)


@pytest.mark.parametrize(
    ("window", "sinks", "dtype"),
    [
        (*case, dtype)
        for number, case in enumerate([(None, False), (None, True), (1, True), (2, False), (7, True), (10_000, False)])
        for dtype in dtype_for(number)
    ],
    ids=str,
)
def test_trees_that_fork_at_several_depths(kernels, window, sinks, dtype):
    rows = rows_of(as_groups(forgetful(cut(dialogues()))))
    for rank, context in ((0, 1), (1, 2)):
        spans = pack(rows, True, TokenSplit(rank, context)).spans
        assert max(len(span.context) for span in spans) > 1
        assert max(span.row_length() for span in spans) > 7
        assert_matches(kernels, spans, 2, 1, 16, dtype, window, sinks)


@pytest.mark.parametrize(
    ("window", "dim", "context", "dtype"),
    [
        (*case, dtype)
        for number, case in enumerate(
            [(5, 20, 1), (64, 256, 2), (None, 8, 2), (None, 64, 1), (150, 8, 1), (100, 192, 3)]
        )
        for dtype in dtype_for(number)
    ],
    ids=str,
)
def test_rows_of_several_tiles_and_stretches(kernels, window, dim, context, dtype):
    for rank in range(context):
        spans = packed([(140, [1, 140, 30]), (3, [65, 2])], rank, context, 4)
        assert_matches(kernels, spans, 2, 1, dim, dtype, window, window != 100)


@pytest.mark.parametrize(
    ("window", "context", "dtype"),
    [
        (*case, dtype)
        for number, case in enumerate([(None, 1), (None, 3), (9, 2), (100, 1)])
        for dtype in dtype_for(number)
    ],
    ids=str,
)
def test_attention_goes_both_ways_within_a_block(kernels, window, context, dtype):
    """Blocks begin and end a prompt, touch, hold one key, exceed the window and a tile, and cross a stretch's end."""
    shape = [(140, [31, 12]), (3, [21])]
    first, second, third = (span.causal_keys for span in packed(shape))
    assert (first, second.stop, len(third)) == (range(170), 181, 23)
    blocks = [range(4), range(4, 20), range(25, 26), range(40, 140), range(150, 169), range(172, 178), range(183, 204)]
    for rank in range(context):
        assert_matches(kernels, packed(shape, rank, context, 4), 2, 1, 16, dtype, window, window == 9, blocks)


@pytest.mark.parametrize("window", [None, 20])
@torch.no_grad()
def test_a_block_has_the_same_bits_however_its_row_is_cut(kernels, window):
    """The first part ends inside a block, before the stretch's end, and reads a cache in which the keys are mixed."""
    blocks, device = [range(10, 50), range(100, 150)], torch.device(DEVICE)
    whole = [Span(range(160), range(160))]
    query, entries = projections(whole, 2, 1, 16, torch.bfloat16)
    expected = dense(query.double(), entries.double(), whole, 0.3, window, blocks=blocks)
    together = kernels.attend(query, entries, Paths(whole, device, None, blocks), 0.3, window)
    slots = np.random.default_rng(0).permutation(160)
    cache = torch.empty_like(entries).index_copy_(0, torch.from_numpy(slots).to(device), entries)
    for part in (range(30, 120), range(120, 160)):
        tables = Paths([Span(range(len(part)), range(part.stop))], device, slots, blocks)
        output = kernels.attend(query[part], cache, tables, 0.3, window)
        assert (output - expected[part]).norm() <= DTYPES[torch.bfloat16] * expected[part].norm()
        if kernels.is_triton or forest._is_fused(query):
            assert torch.equal(output, together[part])


def decode(kernels, query, entries, spans, window, sinks, sharing):
    """The last query of each span, from a cache in which the keys lie in any order. The other slots are poisoned."""
    slots = np.random.default_rng(0).permutation(2 * len(entries))[: len(entries)]
    cache = entries.new_full((2 * len(entries), *entries.shape[1:]), torch.nan)
    cache[slots] = entries
    rows = [slots[list(chain(*span.context, span.causal_keys))] for span in spans]
    table = np.stack([np.pad(row, (0, 512 - len(row)), constant_values=len(cache) + 9) for row in rows])
    offsets, positions = np.arange(len(rows)) * 512, np.array([len(row) - 1 for row in rows])
    common = [
        0,
        *((table[1:, :-1] == table[:-1, :-1]) & (table[1:, 1:] < len(cache)) & (table[:-1, 1:] < len(cache))).sum(1),
    ]
    own, ahead = list_items(find_shared_prefixes(common, offsets, sharing), offsets, positions, sharing.stretch)
    arrays = table, positions, own, np.pad(ahead, ((0, bool(len(ahead))), (0, 0)))
    reading = KeyReads(*(torch.from_numpy(each).to(DEVICE, torch.int32) for each in arrays))
    last = [span.queries[-1] for span in spans]
    return kernels.attend_rows(query[last], cache, reading, 0.3, window, sinks), last, ahead


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "has_sinks", "dtype"),
    [
        (2, 1, 16, None, False, torch.float32),
        (6, 1, 128, None, False, torch.bfloat16),
        (4, 2, 24, None, True, torch.bfloat16),
        (2, 1, 256, None, False, torch.bfloat16),
        pytest.param(2, 1, 512, None, False, torch.bfloat16, marks=pytest.mark.sweep),
        (2, 1, 64, 70, True, torch.bfloat16),
    ],
    ids=str,
)
@torch.no_grad()
def test_decoding_gives_what_a_whole_pass_does(kernels, heads, kv_heads, dim, window, has_sinks, dtype):
    """With prefixes that end inside a stretch or at its end, and rows that go on for whole stretches or not at all."""
    spans = packed([(200, [2, 3, 60, 220]), (128, [2, 140]), (5, [2, 260])])
    query, entries = projections(spans, heads, kv_heads, dim, dtype)
    entries[:, :kv_heads, :2] += 300 * (dtype == torch.bfloat16)  # as Qwen2.5's keys, where only differences count
    sinks = torch.randn(heads, device=DEVICE).to(dtype) if has_sinks else None
    whole = kernels.attend(query, entries, Paths(spans, query.device), 0.3, window, sinks)
    expected = dense(query.double(), entries.double(), spans, 0.3, window, sinks if sinks is None else sinks.double())
    sharing = kernels.sharing(heads // kv_heads, dim, dtype)
    for least_keys in (64, 1000):
        decoded, last, ahead = decode(
            kernels, query, entries, spans, window, sinks, sharing._replace(least_keys=least_keys)
        )
        assert (ahead[:, 1] > 1).any() == (least_keys == 64)
        assert (decoded - expected[last]).norm() <= DTYPES[dtype] * expected[last].norm()
        if dtype == torch.bfloat16 and (kernels.is_triton or forest._is_fused(query)):
            assert torch.equal(decoded, whole[last])


@pytest.mark.parametrize("seed", range(30))
def test_what_is_done_ahead_is_shared_and_never_overlaps(seed):
    draw, sharing = np.random.default_rng(seed), SharingLimits(block=4, stretch=16, most_rows=5, least_keys=8)
    common = [0, *draw.choice([0, 9, 9, 9, 33, 33, 33, 33, 48], draw.integers(30))]
    positions = np.maximum(common, [*common[1:], 0]) + draw.integers(40, size=len(common))
    offsets = np.arange(len(common)) * 100
    own, ahead = list_items(find_shared_prefixes(common, offsets, sharing), offsets, positions, 16)
    done = np.zeros((len(common), 100), int)
    for first, count, offset, start, stop in ahead:
        assert (offset, start % 16, stop % 4) == (offsets[first], 0, 0)
        assert count <= 5
        assert start < stop <= min([start + 16, *common[first + 1 : first + count]])
        done[first : first + count, start:stop] += 1
    for row, shared in enumerate(own[:, 3]):
        whole = range(-(-shared // 16) * 16, positions[row] // 16 * 16)
        assert done[row].tolist() == [key < shared or key in whole for key in range(100)]


def test_groups_under_one_system_prompt_each_read_their_whole_prompt_together():
    common = [300, *[1500] * 7] * 3 + [300] + [300, *[1500] * 3]
    teams = find_shared_prefixes([0, *common[1:]], np.arange(len(common)), SharingLimits(64, 2048, 10, 256))
    assert teams.items[:, [0, 1, 4]].tolist() == [[0, 8, 1472], [8, 8, 1472], [16, 8, 1472], [25, 4, 1472]]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.__name__, args))
        return function(*args, **(kwargs or {}))


def test_a_window_spares_the_keys_that_it_hides():
    spans = packed([(1000, [3] * 8)])
    with Operations() as operations:
        forest.attend(*(x.cpu() for x in projections(spans, 1, 1, 16, torch.float32)), Paths(spans, None), 0.3, 10)
    assert 1000 < sum(args[1].numel() // 16 for name, args in operations.calls if "attention" in name) < 1300
    readers = Paths(spans, torch.device("cpu")).readers(spans[-1].causal_keys.stop, 16, 10).items
    assert (readers[:, 2] - readers[:, 1]).sum() < 2000


@pytest.mark.triton
@pytest.mark.parametrize("window", [None, 4])
def test_the_operators_of_a_layer_do_not_grow_with_the_sequences(window):
    attend = choose_kernels("triton", DEVICE, torch.bfloat16).attend

    def second_layer(completions):
        tables = Paths(packed([(9, [5] * completions)]), torch.device(DEVICE))
        inputs = projections(tables.spans, 2, 1, 16, torch.bfloat16)
        attend(*inputs, tables, 0.3, window).sum().backward()
        with no_host_reads() if DEVICE == "cuda" else nullcontext(), Operations() as operations:
            attend(*inputs, tables, 0.3, window).sum().backward()
        return [name for name, _ in operations.calls]

    assert second_layer(2) == second_layer(9)


def test_copies_of_a_shared_prompt_are_not_kept_for_backward(kernels):
    spans = packed([(100, [2] * 16)])
    inputs, kept = projections(spans, 2, 1, 16, torch.bfloat16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda packed: packed):
        kernels.attend(*inputs, Paths(spans, torch.device(DEVICE)), 0.3)
    assert max(kept) == inputs[0].numel()
