"""Whether a server that we start writes new weights straight into place, or first collects each layer's."""

import os
import re
import shutil
from pathlib import Path

from megatron_grpo.config.sections.vllm import VllmConfig

MODE = "VLLM_RELOAD_MODE"
FIRST_DIRECT_RELEASE = (0, 34)
# With these a server refuses to start in the direct mode. A file of settings may hold any of them.
_RULED_OUT_BY = re.compile(r"-q(=.*)?|--(config(=.*)?|[\w.-]*(quantization|offload|speculative|lora).*)", re.DOTALL)


def can_reload_directly(settings: VllmConfig) -> bool:
    return os.environ.get(MODE) != "layerwise" and not any(map(_RULED_OUT_BY.fullmatch, settings.extra_args))


def installed_release(settings: VllmConfig) -> tuple[int, ...] | None:
    """Return the release of `vllm.executable`, if it is on this machine and in an environment of the usual form."""
    if program := shutil.which(settings.executable):
        for path in Path(program).resolve().parent.parent.glob("lib*/python*/*-packages/vllm-*.dist-info"):
            return tuple(map(int, re.findall(r"\d+", path.name)[:2]))
    return None
