"""The delta net's convolution, and its rule for one token, in Triton.

`convolution.py` and `rule.py` define them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from megatron_grpo.kernels.delta.rule import EPSILON, Tokens

_TILE = {"TOKENS": 16, "BLOCK": 128}
_PROGRAMS = 64  # in backward, for each block of channels. Each sums the taps' gradients over its tokens
_VALUES = 32  # columns of a state for each program


def convolve(inputs: torch.Tensor, taps: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
    return _TritonConvolve.apply(inputs.contiguous(), taps.movedim(-1, 0).contiguous(), sources.contiguous())


def delta_step_(tokens: Tokens, states: torch.Tensor, lanes: torch.Tensor) -> torch.Tensor:
    (rows, key_heads, key_dim), (_, heads, value_dim) = tokens.key.shape, tokens.value.shape
    output = tokens.value.new_empty(tokens.value.shape)
    with torch.cuda.device_of(output):
        delta_step_kernel[(rows * heads, triton.cdiv(value_dim, _VALUES))](
            *(each.contiguous() for each in tokens),
            *(states, lanes, output, EPSILON, key_dim**-0.5, key_heads, heads, key_dim, value_dim),
            KEYS=triton.next_power_of_2(key_dim),
            VALUES=_VALUES,
        )
    return output


class _TritonConvolve(torch.autograd.Function):
    """Takes `taps` as [width, ...]."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, taps: torch.Tensor, sources: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(inputs, taps, sources)
        (width, tokens), channels = sources.shape, taps[0].numel()
        output = inputs.new_empty(tokens, *inputs.shape[1:])
        with torch.cuda.device_of(inputs):
            convolve_kernel[(triton.cdiv(tokens, _TILE["TOKENS"]), triton.cdiv(channels, _TILE["BLOCK"]))](
                inputs, taps, sources, output, len(inputs), tokens, channels, width, **_TILE
            )
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        inputs, taps, sources = ctx.saved_tensors
        (width, tokens), channels = sources.shape, taps[0].numel()
        programs = min(triton.cdiv(tokens, _TILE["TOKENS"]), _PROGRAMS)
        grad_inputs = torch.zeros_like(inputs, dtype=torch.float32)
        partial = grad_inputs.new_empty(programs, *taps.shape)
        with torch.cuda.device_of(inputs):
            convolve_gradients_kernel[(programs, triton.cdiv(channels, _TILE["BLOCK"]))](
                *(inputs, taps, sources, grad.contiguous(), grad_inputs, partial, len(inputs), tokens, channels, width),
                TAPS=triton.next_power_of_2(width),
                **_TILE,
            )
        return grad_inputs.to(inputs.dtype), partial.sum(0).to(taps.dtype), None


@triton.jit
def _tap(
    tile: tl.tuple, tap: tl.constexpr, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One tap's inputs and weights, where those inputs lie, and which of them exist."""
    inputs, taps, sources, rows, tokens, token, channel = tile
    source = tl.load(sources + tap * tokens + token, token < tokens, rows)
    at, exists = source * CHANNELS + channel, (source < rows) & (channel < CHANNELS)
    weights = tl.load(taps + tap * CHANNELS + channel, channel < CHANNELS, 0.0).to(tl.float32)
    return tl.load(inputs + at, exists, 0.0).to(tl.float32), weights, at, exists


@triton.jit
def _sums(tile: tl.tuple, CHANNELS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    x, weights, _, _ = _tap(tile, 0, CHANNELS)
    sums = x * weights
    for tap in tl.static_range(1, WIDTH):
        x, weights, _, _ = _tap(tile, tap, CHANNELS)
        sums += x * weights
    return sums


@triton.jit(do_not_specialize=["rows", "tokens"])
def convolve_kernel(
    inputs: tl.tensor,
    taps: tl.tensor,
    sources: tl.tensor,
    output: tl.tensor,
    rows: int,
    tokens: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    sums = _sums((inputs, taps, sources, rows, tokens, token, channel), CHANNELS, WIDTH)
    activated = (sums * tl.sigmoid(sums)).to(output.dtype.element_ty)
    tl.store(output + token * CHANNELS + channel, activated, (token < tokens) & (channel < CHANNELS))


@triton.jit(do_not_specialize=["rows", "tokens"])
def convolve_gradients_kernel(
    inputs: tl.tensor,
    taps: tl.tensor,
    sources: tl.tensor,
    grads: tl.tensor,
    grad_inputs: tl.tensor,
    partial: tl.tensor,
    rows: int,
    tokens: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An input before a fork feeds any number of tokens, so its gradient is added with atomics."""
    channel, each_tap = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :], tl.arange(0, TAPS)[:, None]
    grad_taps = tl.zeros([TAPS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * TOKENS, tokens, tl.num_programs(0) * TOKENS):
        token = (first + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        tile = inputs, taps, sources, rows, tokens, token, channel
        sums = _sums(tile, CHANNELS, WIDTH)
        sigmoid = tl.sigmoid(sums)
        pull = tl.load(grads + token * CHANNELS + channel, (token < tokens) & (channel < CHANNELS), 0.0).to(tl.float32)
        pull *= sigmoid * (1 + sums * (1 - sigmoid))
        for tap in tl.static_range(WIDTH):
            x, weights, at, exists = _tap(tile, tap, CHANNELS)
            tl.atomic_add(grad_inputs + at, pull * weights, exists, "relaxed")
            grad_taps += tl.where(each_tap == tap, tl.sum(pull * x, 0)[None, :], 0.0)
    target = partial + (tl.program_id(0) * WIDTH + each_tap) * CHANNELS + channel
    tl.store(target, grad_taps, (each_tap < WIDTH) & (channel < CHANNELS))


@triton.jit(do_not_specialize_on_alignment=["lanes"])
def delta_step_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    strengths: tl.tensor,
    states: tl.tensor,
    lanes: tl.tensor,
    output: tl.tensor,
    epsilon: float,
    scale: float,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """One program reads and writes some columns of one head's state, once."""
    place = tl.program_id(0).to(tl.int64)
    line, column = tl.arange(0, KEYS), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    of_key = place // (HEADS // KEY_HEADS) * KEY_DIM + line
    query = tl.load(queries + of_key, line < KEY_DIM, 0.0).to(tl.float32)
    key = tl.load(keys + of_key, line < KEY_DIM, 0.0).to(tl.float32)
    query *= tl.rsqrt(tl.sum(query * query, 0) + epsilon) * scale
    key *= tl.rsqrt(tl.sum(key * key, 0) + epsilon)
    head = tl.load(lanes + place // HEADS) * HEADS + place % HEADS
    at = states + (head * KEY_DIM + line[:, None]) * VALUE_DIM + column[None, :]
    inside = (line[:, None] < KEY_DIM) & (column[None, :] < VALUE_DIM)
    state = tl.load(at, inside, 0.0) * tl.exp(tl.load(log_decays + place))
    value = tl.load(values + place * VALUE_DIM + column, column < VALUE_DIM, 0.0).to(tl.float32)
    written = (value - tl.sum(key[:, None] * state, 0)) * tl.load(strengths + place)
    state += key[:, None] * written[None, :]
    tl.store(at, state, inside)
    read = tl.sum(query[:, None] * state, 0).to(output.dtype.element_ty)
    tl.store(output + place * VALUE_DIM + column, read, column < VALUE_DIM)
