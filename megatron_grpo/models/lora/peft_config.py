"""PEFT's adapter_config.json: what of it we honour, and one that describes an adapter of ours."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from megatron_grpo.config.sections.lora import MAX_RANK
from megatron_grpo.errors import InputError
from megatron_grpo.models.lora.adapter import Adapter, LoraSize
from megatron_grpo.models.lora.projections import all_projections
from megatron_grpo.models.storage.files import read_json

T = TypeVar("T")
MERGE_ADVICE = "To go on from such an adapter, save the model after merge_and_unload(), and train a new one on that"
_Rank = Annotated[int, Field(ge=1, le=MAX_RANK)]

# They choose modules, where we go by the tensors in the file, or do not change what a saved adapter computes.
_WITHOUT_EFFECT = {
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "corda_config", "loftq_config", "ensure_weight_tying"),
}
# The others, such as pissa and loftq, change the base weights as the adapter loads.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal")


class PeftConfig(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], _Rank] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False
    target_parameters: list[str] | None = None
    lora_dropout: float = 0.0
    bias: str = "none"
    init_lora_weights: bool | str = True

    def transposes_experts(self, is_stored_inputs_first: bool) -> bool | None:
        """Whether the PEFT that saved it took an expert's outputs for its inputs. None if its version does not tell.

        Up to 0.18 it read every stack as [experts, inputs, outputs], and 0.19.0 read each the wrong way round.
        """
        fields = self.model_extra or {}
        # PEFT names its version since 0.18. Earlier ones wrote this field, which we do not.
        version = str(fields.get("peft_version") or ("0.17.0" if "megatron_core" in fields else "0.19.1"))
        release = tuple(map(int, re.findall(r"\d+", version)[:3]))
        if len(release) < 3 or ("dev" in version and (0, 18, 1) <= release <= (0, 19, 1)):
            return None
        return release == (0, 19, 0) or (release < (0, 19, 0) and not is_stored_inputs_first)

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self.target_parameters or ())

    def size_of(self, name: str) -> LoraSize:
        """Return the rank and alpha of a module or parameter, by its name in transformers' model."""
        return LoraSize(_first(self.rank_pattern, name, self.r), _first(self.alpha_pattern, name, self.lora_alpha))


def read_peft_config(path: Path) -> PeftConfig:
    """PEFT's variants are all off by default, so one that we have never heard of is refused too."""
    try:
        config = PeftConfig.model_validate(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        problem = "is missing" if first["type"] == "missing" else f"{first['input']!r:.60} is not supported"
        raise InputError(f"{path}: {field} {problem} ({first['msg']})") from None
    unsupported = {
        key: value
        for key, value in (config.model_extra or {}).items()
        if key not in _WITHOUT_EFFECT and not key.startswith("unsloth_")
    }
    if str(config.init_lora_weights).lower() not in _PLAIN_STARTS:
        unsupported["init_lora_weights"] = config.init_lora_weights
    if config.bias != "none":
        unsupported["bias"] = config.bias
    if listed := ", ".join(f"{key}={value!r:.60}" for key, value in unsupported.items() if value):
        raise InputError(
            f"{path}: only plain LoRA is supported, and not {listed}. If that is only another tool's note, delete it. "
            f"{MERGE_ADVICE}"
        )
    return config


def describe(adapter: Adapter, base_model: str) -> dict[str, Any]:
    """The config with which PEFT adapts these projections and no others."""
    rank, alpha = Counter(adapter.sizes.values()).most_common(1)[0][0]
    modules: list[str] = []
    parameters: list[str] = []
    sizes = {}
    for name, is_parameter, size in _targets(adapter):
        (parameters if is_parameter else modules).append(name)
        sizes[re.escape(name)] = size
    vision, carried = adapter.model.vision, adapter.model.names.carried
    towers = [*(vision.parts if vision and vision.has_like_names else ())]
    towers += ["audio_tower"] * any("audio_tower" in name for name in carried)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": _plain(alpha),
        "use_rslora": adapter.rslora,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": modules,
        "rank_pattern": {name: size.rank for name, size in sizes.items() if size.rank != rank},
        "alpha_pattern": {name: _plain(size.alpha) for name, size in sizes.items() if size.alpha != alpha},
        **({"target_parameters": parameters} if parameters else {}),
        **({"exclude_modules": f".*({'|'.join(towers)}).*"} if towers else {}),
    }


def _targets(adapter: Adapter) -> Iterator[tuple[str, bool, LoraSize]]:
    """Yield what PEFT must adapt. One name covers layers that are alike. Experts and routers are parameters to it."""
    projections = all_projections(adapter.model)
    keys = defaultdict(list)
    for key, projection in projections.items():
        keys[projection.name].append(key)
    for name, in_layers in keys.items():
        projection, sizes = projections[in_layers[0]], {key: adapter.sizes.get(key) for key in in_layers}
        for target, size in ({name: sizes[in_layers[0]]} if len(set(sizes.values())) == 1 else sizes).items():
            if size:
                is_parameter = bool(projection.is_router or projection.experts)
                yield f"{target}.weight" if projection.is_router else target, is_parameter, size


def _first(patterns: Mapping[re.Pattern[str], T] | None, name: str, default: T) -> T:
    """Return the value of the first pattern that matches the end of the name, from a dot on."""
    ends = [name, *(name[dot.end() :] for dot in re.finditer(r"\.", name))]
    return next((value for pattern, value in (patterns or {}).items() if any(map(pattern.fullmatch, ends))), default)


def _plain(alpha: float) -> float:
    return int(alpha) if alpha == int(alpha) else alpha
