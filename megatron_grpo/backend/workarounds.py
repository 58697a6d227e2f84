"""Everything that unforked megatron-core needs from us, each with its reason, and all version differences.

Importing this module imports megatron, so import it first.
"""

import contextlib
import importlib.machinery
import io
import logging
import sys
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megatron_grpo.kernels import nvidia
from megatron_grpo.kernels.layers.linear import add_product_

# Running without CUDA.
#
# Megatron names CUDA all over, though its maths and collectives run anywhere. On a machine without a GPU,
# the global name `torch` in each megatron.core module becomes a proxy whose "cuda" is the CPU.

_CPU = torch.device("cpu")


class _Proxy(types.ModuleType):
    def __init__(self, real: types.ModuleType, **overrides: Any) -> None:
        super().__init__(real.__name__)
        vars(self).update(overrides, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _DeviceType(type):
    """The metaclass of the stand-in for `torch.device`, which is both called and used in `isinstance`."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.device)

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return _CPU if args and str(args[0]).startswith("cuda") else torch.device(*args, **kwargs)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _FinishedStream:
    """A stream with nothing to wait for, as CPU work is done when its call returns."""

    __init__ = wait_stream = synchronize = _nothing


def _creating_on_cpu(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def wrapper(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = _CPU
        return create(*args, **kwargs)

    return wrapper


def _add_weight_gradient(inputs: torch.Tensor, grad_outputs: torch.Tensor, total: torch.Tensor) -> None:
    add_product_(total, grad_outputs.T, inputs)


def _cpu_torch() -> _Proxy:
    def rng_state(*args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.get_rng_state()

    cuda = _Proxy(
        torch.cuda,
        current_device=lambda: _CPU,
        synchronize=_nothing,
        get_rng_state=rng_state,
        random=_Proxy(torch.cuda.random, get_rng_state=rng_state),
        manual_seed=torch.default_generator.manual_seed,
        is_current_stream_capturing=lambda: False,
        Stream=_FinishedStream,
        current_stream=_FinishedStream,
        stream=contextlib.nullcontext,
    )
    factories = ("tensor", "zeros", "ones", "empty", "empty_like")
    creators = {name: _creating_on_cpu(getattr(torch, name)) for name in factories}
    return _Proxy(torch, cuda=cuda, device=_DeviceType("device", (), {}), **creators)


def _patch_tensor_methods() -> None:
    """Methods cannot go through the proxy, so these two look at their caller, and change only for megatron."""
    real_cuda, real_type = torch.Tensor.cuda, torch.Tensor.type

    def called_from(package: str) -> bool:
        return str(sys._getframe(2).f_globals.get("__name__")).startswith(package)

    def cuda(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor if called_from("megatron.core") else real_cuda(tensor, *args, **kwargs)

    def type_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(tensor, *args, **kwargs)
        if isinstance(result, str) and called_from("megatron.core.optimizer"):
            return result.replace("torch.", "torch.cuda.")  # the optimizers compare with "torch.cuda.FloatTensor"
        return result

    setattr(torch.Tensor, "cuda", cuda)  # noqa: B010
    setattr(torch.Tensor, "type", type_)  # noqa: B010


class _ImportHook:
    """Patches each module of megatron as it loads, because megatron imports some of them late."""

    def __init__(self) -> None:
        self._torch = None if torch.cuda.is_available() else _cpu_torch()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith("megatron.core") else None
        if spec and isinstance(loader := spec.loader, importlib.machinery.SourceFileLoader):
            execute = loader.exec_module

            def execute_and_adapt(module: types.ModuleType) -> None:
                execute(module)
                self.adapt(module)

            setattr(loader, "exec_module", execute_and_adapt)  # noqa: B010
        return spec

    def adapt(self, module: types.ModuleType) -> None:
        names, name = vars(module), module.__name__.removeprefix("megatron.core.")
        if name == "tensor_parallel.layers":  # in place of apex's kernel, which adds a weight gradient in float32
            names["_grad_accum_fusion_available"] = True
            names["fused_weight_gradient_mlp_cuda"] = types.SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
        if name == "fusions.fused_embedding_wgrad":  # 0.21 would launch it wherever Triton merely imports
            names["HAVE_TRITON"] = False
        if self._torch is None:
            return
        if names.get("torch") is torch:
            names["torch"] = self._torch
        if name == "jit":  # torch.compile would need a C++ compiler, and seconds for each new shape
            names["jit_fuser"] = names["noop_decorator"]
        if name == "tensor_parallel.random":
            names["_set_cuda_rng_state"] = lambda state, *args, **kwargs: torch.set_rng_state(state)


def _hide_unusable_packages() -> None:
    """Megatron uses Transformer Engine and apex wherever they import, on CPU too, and expects only ImportError."""
    for package in nvidia.PACKAGES:
        if (found := nvidia.status(package)).installed and found.problem:
            for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
                sys.modules[name] = None  # type: ignore[assignment]


def _install() -> None:
    _hide_unusable_packages()
    hook = _ImportHook()
    sys.meta_path.insert(0, hook)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core"):  # the user's program got there first
            hook.adapt(module)
    if not torch.cuda.is_available():
        _patch_tensor_methods()
    # On every rank, megatron warns of each optional package that it lacks and of its own deprecated calls.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", r"\w+ was called without `pg_collection`", FutureWarning)  # works until 0.23
    logging.getLogger("megatron").setLevel(logging.ERROR)


_install()

with warnings.catch_warnings(action="ignore"):
    import torch.distributed.checkpoint as dcp
    from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
    from megatron.core.dist_checkpointing.strategies import torch as torch_strategy
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator


# Faults and gaps in megatron-core.


class KnownShapesCommunicator(P2PCommunicator):
    """Pipeline stages know each other's shapes from the plan, and so do not exchange them.

    Megatron's exchange stalls the device for each message. With two interleaved stages it also swaps the
    forward and the backward shape in 0.16.1, and deadlocks on as many micro-batches as stages.
    """

    def __init__(self, group: Any, config: Any, forward: Iterable[Any], backward: Iterable[Any]) -> None:
        super().__init__(group, config)
        self._forward, self._backward = iter(forward), iter(backward)

    def _communicate_shapes(self, send_next: Any, send_prev: Any, recv_prev: bool, recv_next: bool) -> Any:
        return next(self._forward) if recv_prev else None, next(self._backward) if recv_next else None


def transport_settings(interleaved: bool) -> dict[str, Any]:
    return {
        # With two interleaved stages, the previous and the next rank are one peer. Batched messages then
        # cross in 0.16.1, and gradients are silently wrong.
        "batch_p2p_comm": not interleaved,
        "overlap_p2p_comm": interleaved,
        "batch_p2p_sync": False,  # it stalls the device after each message, for a race in old versions of torch
        "variable_seq_lengths": True,
        # Variable lengths are refused with the default dispatcher, even for a model without experts.
        "moe_token_dispatcher_type": "alltoall",
    }


def mark_tensor_parallel(parameter: torch.Tensor, dim: int | None, is_copy: bool) -> None:
    """Set what 0.16.1 sets only as it draws random weights. Without it the gradient norm misses TP shards.

    The norm counts an unmarked parameter on TP rank 0 alone, even an expert's, of which other TP ranks have others.
    """
    is_counted = dim is not None or not (is_copy or getattr(parameter, "allreduce", True))
    vars(parameter).update(
        tensor_model_parallel=is_counted, partition_dim=-1 if dim is None else dim, partition_stride=1
    )


def skip_exchanges_with_itself(module: Any) -> None:
    """A lone replica still reduces and gathers its buffers in place, and gloo does each through a whole copy."""
    module.finish_grad_sync = module.start_param_sync = _nothing


def apply_weight_decay(group: dict[str, Any], weight_decay: float) -> None:
    """`wd_mult`, which spares norm weights and biases, takes effect only through Megatron's own scheduler."""
    group["weight_decay"] = weight_decay * group.get("wd_mult", 1.0)


def owned_elements(optimizer: Any, parameter: torch.Tensor) -> tuple[range, torch.Tensor] | None:
    """The elements of `parameter` that a distributed optimizer updates on this rank, and their float32 master.

    Megatron has no public way to ask.
    """
    if parameter not in optimizer.model_param_gbuf_map:
        return None
    owned = optimizer._get_model_param_range_map(parameter)["param"]
    group, index = optimizer.model_param_group_index_map[parameter]
    return range(owned.start, owned.end), optimizer.optimizer.param_groups[group]["params"][index]


def _as_torch_state(sharded_state: dict[str, Any], loading: bool) -> dict[str, Any]:
    by_key, _, _ = torch_strategy._replace_state_dict_keys_with_sharded_keys(sharded_state, not loading)
    return torch_strategy.mcore_to_pyt_state_dict(by_key, loading)


class _SmallFilesWriter(dcp.FileSystemWriter):
    """Torch keeps a host copy of each tensor until its file is closed. With one file, that doubles the state."""

    file_bytes = 1 << 28

    def write_data(self, plan: Any, planner: Any) -> Any:
        files, size = defaultdict(list), 0
        for item in plan.items:
            files[size // self.file_bytes].append(item)
            size += item.tensor_storage_size() or 0
        results = []
        for number, items in files.items():
            place = replace(plan.storage_data, prefix=f"{plan.storage_data.prefix}{number or ''}")
            results += super().write_data(replace(plan, items=items, storage_data=place), planner).value()
        written: Any = torch.futures.Future()
        written.set_result(results)
        return written


def save_sharded(sharded_state: dict[str, Any], folder: Path, group: Any, on_tensor: Callable[[], None]) -> None:
    """Megatron's own `save` talks over the default group, which training uses meanwhile.

    0.16.1 also forks writers, and a manager that runs the user's script again and outlives a killed rank.
    """

    class SavePlanner(torch_strategy.MCoreSavePlanner):
        def resolve_data(self, item: Any) -> Any:
            on_tensor()
            return super().resolve_data(item)

    planner = SavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    writer = _SmallFilesWriter(folder, per_thread_copy_ahead=0)  # to copy ahead, a new thread would open GPU 0
    dcp.save(_as_torch_state(sharded_state, False), storage_writer=writer, planner=planner, process_group=group)
    if group.rank() == 0:  # Megatron's tools look for these two
        torch.save({}, common := io.BytesIO())
        (folder / "common.pt").write_bytes(common.getvalue())
        save_config(CheckpointingConfig("torch_dist", 1), str(folder))


def load_sharded(sharded_state: dict[str, Any], reader: dcp.FileSystemReader, on_tensor: Callable[[], None]) -> None:
    """Megatron's own `load` unpickles files of the folder, and neither version reads the other's common state."""

    class LoadPlanner(torch_strategy.MCoreLoadPlanner):
        def commit_tensor(self, item: Any, tensor: torch.Tensor) -> None:
            on_tensor()
            super().commit_tensor(item, tensor)

    planner = LoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    dcp.load(_as_torch_state(sharded_state, True), storage_reader=reader, planner=planner)


# Differences between 0.16.1 and 0.21.


def gradients_for_norm(optimizer: Any) -> list[torch.Tensor]:
    """This rank's gradients, less those that another rank of the optimizer's statistics group counts."""
    renamed = hasattr(optimizer, "get_grads_for_grad_norm")
    return optimizer.get_grads_for_grad_norm() if renamed else optimizer.get_main_grads_for_grad_norm()
