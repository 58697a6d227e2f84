"""Transformer Engine's parameter names, marks, bias handling and optimizer state, as its source has them."""

import types

import torch
import torch.nn.functional as F


def _parameter(*shape, dtype, **marks):
    parameter = torch.nn.Parameter(torch.full(shape, torch.nan, dtype=dtype))  # a weight that is never loaded shows
    vars(parameter).update(marks)
    return parameter


class RMSNorm(torch.nn.Module):
    def __init__(self, eps, sequence_parallel, params_dtype, normalized_shape=None, hidden_size=None, **unused):
        super().__init__()
        size = normalized_shape or hidden_size
        self.eps, self.weight = eps, _parameter(size, dtype=params_dtype, sequence_parallel=sequence_parallel)

    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class _AccumulatingLinear(torch.autograd.Function):
    """With `fuse_wgrad_accumulation`, the weight's gradient goes to `main_grad`, and autograd gets a dummy.

    That of a first micro-batch replaces what is there.
    """

    @staticmethod
    def forward(ctx, x, weight, is_first_microbatch):
        ctx.save_for_backward(x)
        ctx.weight, ctx.kept = weight, 0 if is_first_microbatch else 1
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx, grad):
        (x,), weight = ctx.saved_tensors, ctx.weight
        weight.main_grad.addmm_(grad.flatten(0, -2).T.float(), x.flatten(0, -2).float(), beta=ctx.kept)
        weight.grad_added_to_main_grad = True
        return grad @ weight, torch.full_like(weight, torch.nan), None


class Linear(torch.nn.Module):
    def __init__(self, in_features, out_features, *, bias, return_bias, parallel_mode, params_dtype, **options):
        super().__init__()
        self.tp_group, self.tp_size = options["tp_group"], options["tp_size"]
        self.fuse_wgrad_accumulation = options["fuse_wgrad_accumulation"]
        self.use_bias, self.return_bias, self.parallel_mode = bias, return_bias, parallel_mode
        self.sequence_parallel = options["sequence_parallel"] and self.tp_size > 1
        self.in_features = in_features // (self.tp_size if parallel_mode == "row" else 1)
        self.out_features = out_features // (self.tp_size if parallel_mode == "column" else 1)
        self.weight = _parameter(self.out_features, self.in_features, dtype=params_dtype)
        marks = {"sequence_parallel": self.sequence_parallel} if parallel_mode == "row" else {}
        self.bias = _parameter(self.out_features, dtype=params_dtype, **marks) if bias else torch.Tensor()

    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def forward(self, x, is_first_microbatch=None):
        from megatron.core import tensor_parallel as tp

        split, group = self.sequence_parallel, self.tp_group
        if self.parallel_mode == "column":
            x = (tp.gather_from_sequence_parallel_region if split else tp.copy_to_tensor_model_parallel_region)(
                x, group=group
            )
        accumulates = self.fuse_wgrad_accumulation and self.weight.requires_grad
        x = _AccumulatingLinear.apply(x, self.weight, is_first_microbatch) if accumulates else F.linear(x, self.weight)
        if self.parallel_mode == "row":
            x = (
                tp.reduce_scatter_to_sequence_parallel_region if split else tp.reduce_from_tensor_model_parallel_region
            )(x, group=group)
        if self.return_bias:
            return x, self.bias.to(x.dtype)
        return x + self.bias if self.use_bias else x


class LayerNormLinear(Linear):
    def __init__(self, *, eps, normalization, **options):
        super().__init__(**options)
        assert normalization == "RMSNorm"
        self.eps = eps
        self.layer_norm_weight = _parameter(
            self.in_features, dtype=self.weight.dtype, sequence_parallel=self.sequence_parallel
        )

    def forward(self, x, is_first_microbatch=None):
        return super().forward(F.rms_norm(x, x.shape[-1:], self.layer_norm_weight, self.eps), is_first_microbatch)


class FusedAdam(torch.optim.Optimizer):
    """Unlike torch's, it counts steps for each group. apex's does the same."""

    def __init__(self, params, lr, weight_decay, betas, eps, adam_w_mode, **unused):
        assert adam_w_mode
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for parameter in group["params"]:
                if not (state := self.state[parameter]):
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                mean = state["exp_avg"].lerp_(parameter.grad, 1 - first) / (1 - first**step)
                square = state["exp_avg_sq"].lerp_(parameter.grad.square(), 1 - second) / (1 - second**step)
                parameter -= group["lr"] * (mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * parameter)


FusedSGD = torch.optim.SGD
FP8GlobalStateManager = types.SimpleNamespace(AUTOCAST_DEPTH=0, reset=lambda: None)
_SplitAlongDim = types.SimpleNamespace(apply=lambda tensor, dim, sizes: tensor.split(sizes, dim))


def no_torch_dynamo():
    return lambda function: function


def get_dummy_wgrad(shape, dtype, zero=False):
    return torch.zeros(shape, dtype=dtype)
