"""Torch's four variable-length CUDA operators, imitated on CPU.

Calls go through the real schemas. The layouts and checks follow torch's CUDA source, as read; only
`make gpu-check` shows that the reading is right.
"""

from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class VarlenStandIn(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return _OPERATORS.get(function, function)(*args, **(kwargs or {}))


def _scores(query, key, query_starts, key_starts, most_queries, most_keys, scale, window, window_from_first_key=False):
    """[heads, queries, keys], with the causal mask and the window aligned at each sequence's last key."""
    assert query.is_contiguous()
    assert key.is_contiguous()
    assert query.shape[2] % 8 == 0
    for starts, total, most in ((query_starts, len(query), most_queries), (key_starts, len(key), most_keys)):
        assert starts.dtype == torch.int32
        assert starts.is_contiguous()
        assert (starts[0], starts[-1]) == (0, total)
        assert starts.diff().max() <= most
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for (q0, q1), (k0, k1) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        diagonal = (k1 - k0) - (q1 - q0)
        block = torch.ones(q1 - q0, k1 - k0).tril(diagonal)
        seen[q0:q1, k0:k1] = block.triu((0 if window_from_first_key else diagonal) - window + 1) if window else block
    return (_heads(query, query) @ _heads(key, query).mT * scale).masked_fill(~seen, -torch.inf)


def _heads(tensor, query):
    return tensor.double().repeat_interleave(query.shape[1] // tensor.shape[1], 1).transpose(0, 1)


def _forward(query, key, value, sequences, *options):
    scores = _scores(query, key, *sequences, *options)
    output = (scores.softmax(2) @ _heads(value, query)).transpose(0, 1)
    return output.to(query.dtype).contiguous(), scores.logsumexp(2).float()


def _backward(grad, query, key, value, output, logsumexp, sequences, scale, *window):
    """From the saved output and log-sum-exp, as the kernels work, so that a mix-up of those shows."""
    weights = (_scores(query, key, *sequences, scale, *window) - logsumexp[..., None]).exp()
    grad, queries, keys, values, output = (_heads(tensor, query) for tensor in (grad, query, key, value, output))
    grad_scores = weights * (grad @ values.mT - (grad * output).sum(2, keepdim=True)) * scale
    gradients = grad_scores @ keys, grad_scores.mT @ queries, weights.mT @ grad
    return [
        gradient.transpose(0, 1).unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
        for gradient, like in zip(gradients, (query, key, value), strict=True)
    ]


def _flash_window(causal, window_size_left=None, window_size_right=None):
    assert causal or window_size_right == 0
    return None if window_size_left is None else window_size_left + 1


def _flash_forward(query, key, value, *rest, scale, **sides):
    """The log-sum-exp is [heads, queries]."""
    *sequences, dropout, causal, debug = rest
    assert query.dtype in (torch.bfloat16, torch.float16)
    assert (dropout, debug) == (0, False)
    assert sequences[2] > 1, "this selects the path for decoding"
    results = _forward(query, key, value, sequences, scale, _flash_window(causal, **sides))
    return *results, torch.empty(2), torch.empty(()), torch.empty(0)


def _flash_backward(grad, query, key, value, output, logsumexp, *rest, scale, **sides):
    *sequences, dropout, causal, state, unused = rest
    assert (dropout, state.shape, unused.shape) == (0, (2,), ())
    assert (logsumexp.dtype, logsumexp.is_contiguous()) == (torch.float32, True)
    return tuple(
        _backward(grad, query, key, value, output, logsumexp, sequences, scale, _flash_window(causal, **sides))
    )


def _efficient_forward(query, key, value, bias, *rest, scale, window_size=None):
    """The log-sum-exp is [sequences, heads, the most queries rounded up to 32], and in part never written."""
    *sequences, dropout, mask_type, keep_logsumexp = rest
    assert (len(query), query.shape[2], bias, dropout, mask_type, keep_logsumexp) == (1, key.shape[2], None, 0, 2, True)
    output, logsumexp = _forward(query[0], key[0], value[0], sequences, scale, window_size)
    lengths = sequences[0].diff().tolist()
    padded = torch.full((len(lengths), len(logsumexp), sequences[2] + -sequences[2] % 32), torch.nan)
    for each, part, length in zip(padded, logsumexp.split(lengths, 1), lengths, strict=True):
        each[:, :length], each[:, length : length + -length % 32] = part, torch.inf
    return output[None], padded, torch.empty(()), torch.empty(()), *sequences[2:]


def _efficient_backward(grad, query, key, value, bias, output, *rest, scale, window_size=None):
    *sequences, logsumexp, dropout, _, _, mask_type, bias_gradient = rest
    assert (len(query), query.shape[2], bias, dropout, mask_type, bias_gradient) == (1, key.shape[2], None, 0, 2, False)
    assert sequences[2] <= query.shape[1]
    assert sequences[3] <= key.shape[1]
    assert (logsumexp.dtype, logsumexp.is_contiguous(), logsumexp.shape[2] % 32) == (torch.float32, True, 0)
    lengths = sequences[0].diff().tolist()
    logsumexp = torch.cat([each[:, :length] for each, length in zip(logsumexp, lengths, strict=True)], 1)
    # In kernel_backward.h, the causal mask moves by `num_keys - num_queries`, and the window's mask does not.
    window = window_size, True
    gradients = _backward(grad[0], query[0], key[0], value[0], output[0], logsumexp, sequences, scale, *window)
    return *(gradient[None] for gradient in gradients), None


_OPERATORS = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten._efficient_attention_forward.default: _efficient_forward,
    aten._efficient_attention_backward.default: _efficient_backward,
}
