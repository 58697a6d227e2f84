"""Keep transformers' layers in plain torch."""

import importlib
import sys

from transformers.models.auto.configuration_auto import model_type_to_module_name

_KERNEL_PACKAGES = ("fla", "causal_conv1d")


def import_without_kernels(model_type: str) -> None:
    """A family's module takes these packages' kernels when it is first imported, wherever they are installed.

    They take neither float64 nor a CPU's tensors, and the trainer's own kernels are no reference for it.
    """
    family = model_type_to_module_name(model_type)
    imported = {name: sys.modules[name] for name in _KERNEL_PACKAGES if name in sys.modules}
    sys.modules.update(dict.fromkeys(_KERNEL_PACKAGES))  # type: ignore[arg-type]
    try:
        importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    finally:
        for name in _KERNEL_PACKAGES:
            del sys.modules[name]
        sys.modules.update(imported)
