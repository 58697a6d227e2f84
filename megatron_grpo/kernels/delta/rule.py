"""The gated delta rule in plain torch, in float32.

A value head has a state S [key_dim, value_dim]. With q and k of length 1, a token does this:

    S ← exp(log_decay)·S;  S ← S + k ⊗ strength·(v − k·S);  output = q·S / √key_dim
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from megatron_grpo.kernels.delta.segments import ScanSchedule, Segments

EPSILON = 1e-6
_FORGOTTEN = -40.0  # a log-decay far below float32's precision; smaller factors would only breed slow denormals
_RECOMPUTED_FROM = 2**20  # numbers in the values; autograd would keep some 15 times as many


class Tokens(NamedTuple):
    query: torch.Tensor  # [tokens, key_heads, key_dim], of any length
    key: torch.Tensor
    value: torch.Tensor  # [tokens, value_heads, value_dim]; neighbours share a key head
    log_decay: torch.Tensor  # [tokens, value_heads]
    strength: torch.Tensor


def scan(tokens: Tokens, state: torch.Tensor | None, segments: Segments) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs, and each segment's last state. `state` is [segments, value_heads, key_dim, value_dim], or zeros."""
    if torch.is_grad_enabled() and tokens.value.numel() >= _RECOMPUTED_FROM:
        return checkpoint(_scan, segments.schedule, state, *tokens, use_reentrant=False, preserve_rng_state=False)
    return _scan(segments.schedule, state, *tokens)


def step_(tokens: Tokens, states: torch.Tensor, lanes: torch.Tensor) -> torch.Tensor:
    """Update `states[lanes[i]]` with token i, and return the outputs."""
    state = states.index_select(0, lanes)
    query, key, value, log_decay, strength = (tensor.to(state.dtype) for tensor in tokens)
    probes = torch.stack(_normalized(query, key), 2).repeat_interleave(value.shape[1] // key.shape[1], 1)
    query, key = probes.unbind(2)
    recalled, predicted = (probes @ state.mul_(log_decay.exp()[..., None, None])).unbind(2)
    written = (value - predicted).mul_(strength[..., None])
    states.index_copy_(0, lanes, state.addcmul_(key[..., None], written[..., None, :]))
    return recalled.addcmul((query * key).sum(2, keepdim=True), written).to(tokens.value.dtype)


class _Chunks(NamedTuple):
    """What does not depend on the state that a chunk starts from. Each is [chunks, value_heads, ...]."""

    probes: torch.Tensor  # [2·size, key_dim]: the queries, then the keys, as they meet that state
    values: torch.Tensor  # [size, value_dim]
    writes: torch.Tensor  # [size, size]: from the values that the state misses, to what each token writes
    reads: torch.Tensor  # [size, size]: from those writes to the outputs
    keys: torch.Tensor  # [size, key_dim], as they lie in the last state
    kept: torch.Tensor  # [1, 1], what is left of the first state in the last


def _scan(
    schedule: ScanSchedule, state: torch.Tensor | None, *tensors: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = Tokens(*tensors)
    chunks = _chunks(tokens, schedule)
    if state is None:
        state = chunks.values.new_zeros(
            len(schedule.ranks), tokens.value.shape[1], tokens.key.shape[2], tokens.value.shape[2]
        )
    else:
        state = state.index_select(0, schedule.by_length).to(chunks.values.dtype)
    outputs, finished = [], []
    # A slice for each step would cost backward a whole tensor of zeros each.
    for probes, values, writes, reads, keys, kept in zip(
        *(each.split(schedule.counts) for each in chunks), strict=True
    ):
        if ended := len(state) - len(values):
            state, last = state.split_with_sizes([len(values), ended])
            finished.append(last)
        recalled, predicted = (probes @ state).chunk(2, 2)
        written = writes @ (values - predicted)
        outputs.append((recalled + reads @ written).transpose(1, 2).to(tokens.value.dtype))
        state = (keys.mT @ written).addcmul_(kept, state)
    output = torch.cat(outputs).flatten(0, 1).index_select(0, schedule.slots)
    return output, torch.cat([state, *reversed(finished)]).index_select(0, schedule.ranks)


def _chunks(tokens: Tokens, schedule: ScanSchedule) -> _Chunks:
    dtype, size = torch.promote_types(tokens.value.dtype, torch.float32), schedule.tokens.shape[1]

    def chunked(tensor: torch.Tensor) -> torch.Tensor:
        """Rearrange as [chunks, key_heads, the value heads of each or 1, size, columns]."""
        taken = tensor.index_select(0, schedule.tokens.flatten())
        by_head = taken.view(*schedule.tokens.shape, tokens.key.shape[1], -1, tensor.shape[2]).movedim(1, 3)
        return by_head.to(dtype).contiguous()

    query, key = _normalized(chunked(tokens.query), chunked(tokens.key))
    padding = schedule.padding[:, None, None, :, None]  # it neither decays the state nor writes to it
    log_decay, strength = (chunked(each[..., None]).masked_fill(padding, 0) for each in tokens[3:])
    # [i, j] sums the tokens after j up to i. A difference of running sums would cancel, and overflow for i < j.
    between = _decay(log_decay.expand(-1, -1, -1, -1, size).tril(-1).cumsum(3)).tril()
    since_start = _decay(log_decay.cumsum(3))
    # Each write depends on the earlier ones. Decay only rescales that triangular system, so it can come after.
    identity = torch.eye(size, dtype=dtype, device=key.device)
    writes = torch.linalg.solve_triangular(
        strength * (key @ key.mT), strength * identity, upper=False, unitriangular=True
    )
    parts = (
        torch.cat([query, key], 3) * since_start.repeat(1, 1, 1, 2, 1),
        chunked(tokens.value),
        between * writes,
        between * (query @ key.mT),
        key * between[..., -1, :, None],
        since_start[..., -1:, :],
    )
    return _Chunks(*(part.flatten(1, 2) for part in parts))


def _decay(log_decay: torch.Tensor) -> torch.Tensor:
    return F.threshold(log_decay, _FORGOTTEN, -torch.inf).exp()


def _normalized(query: torch.Tensor, key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    query_scale, key_scale = ((each.square().sum(-1, keepdim=True) + EPSILON).rsqrt() for each in (query, key))
    return query * (query_scale * key.shape[-1] ** -0.5), key * key_scale
