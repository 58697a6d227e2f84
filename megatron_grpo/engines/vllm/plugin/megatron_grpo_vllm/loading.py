"""Put tensors with Hugging Face names into a running vLLM model."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from vllm.model_executor.model_loader import reload
from vllm.platforms import current_platform

_PLAIN_METHODS = ("UnquantizedLinearMethod", "UnquantizedEmbeddingMethod")
_HAS_RELOAD_MODES = hasattr(reload, "start_reload")  # since 0.34, where a server may reload other than layerwise


class WeightReload:
    """One replacement of all weights.

    Where vLLM keeps weights as a checkpoint has them, they are copied straight into place. Where it repacks them
    (quantization, experts, oneDNN), its own reload does: the direct one in place, and the layerwise one by building
    each layer anew, for which it holds all that has come for that layer.
    """

    def __init__(self, model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
        self._model, self._model_config, self._device = model, model_config, device
        # A quantized model has parameters, such as scales, that no checkpoint tensor fills.
        self._missing = set() if model_config.quantization else _plain(dict(model.named_parameters()))
        self._in_place = _keeps_checkpoint_layout(model)
        if hasattr(model, "_ckpt_param_names"):  # it reloads directly, and keeps the parameters that it derives
            self._missing &= _plain(model._ckpt_param_names)  # type: ignore[arg-type]
        if not self._in_place:
            _repack_cpu_experts(model)
            (reload.start_reload if _HAS_RELOAD_MODES else reload.initialize_layerwise_reload)(model)
            # The layerwise reload takes those away, such as latent attention's W_UV and W_UK_T.
            self._missing &= _plain(dict(model.named_parameters(remove_duplicate=False)))

    def load(self, tensors: dict[str, torch.Tensor]) -> None:
        """Load some tensors, whose memory is free for reuse when this returns."""
        # The layerwise reload holds on to a tensor until the rest of its layer has come.
        weights = ((name, tensor if self._in_place else tensor.clone()) for name, tensor in _by_expert(tensors))
        loaded = self._model.load_weights(weights)  # type: ignore[operator]
        self._missing = set() if loaded is None else self._missing - _plain(loaded)

    def finish(self) -> list[str]:
        """Return the model's parameters that got nothing."""
        if not self._in_place and _HAS_RELOAD_MODES:
            reload.finish_reload(self._model, self._model_config, self._device)
        elif not self._in_place:
            reload.finalize_layerwise_reload(self._model, self._model_config)
        return sorted(self._missing)

    def abandon(self) -> None:
        """Put the layers back together, so that the next update finds a whole model."""
        with suppress(Exception):  # vLLM may object to the missing tensors
            self.finish()


def _plain(names: Iterable[str]) -> set[str]:
    """Return the names without the wrapper that --enable-lora puts around each layer that an adapter could change."""
    return {name.replace(".base_layer.", ".") for name in names}


def _by_expert(tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Split gpt-oss's stacks. vLLM copies whole ones past its loaders, so a layerwise reload would drop them."""
    for name, tensor in tensors.items():
        layer, _, field = name.rpartition(".")
        if layer.endswith(".mlp.experts"):
            yield from ((f"{layer}.{expert}.{field}", part) for expert, part in enumerate(tensor))
        else:
            yield name, tensor


def _keeps_checkpoint_layout(model: torch.nn.Module) -> bool:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        return False
    if hasattr(model, "process_weights_after_loading"):
        return False
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if method is not None and type(method).__name__ not in _PLAIN_METHODS:
            return False
        if type(module).__name__ == "MLAAttention":  # it keeps matrices that it derives from the weights
            return False
    return all(parameter.numel() for parameter in model.parameters())  # CPU kernels that repack a weight empty it


def _repack_cpu_experts(model: torch.nn.Module) -> None:
    """vLLM's CPU backend packs experts only when it builds their kernel, so a plain reload computes garbage."""
    if current_platform.is_cpu():
        for module in model.modules():
            method: Any = getattr(module, "quant_method", None)
            if type(method).__name__ == "UnquantizedFusedMoEMethod":
                method.moe_kernel = None
