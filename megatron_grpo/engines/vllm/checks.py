"""Check that a server has the model and the settings that a run depends on."""

import asyncio
import json
import logging
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.vllm.launch.command import HUB_FORMAT
from megatron_grpo.engines.vllm.plugin.megatron_grpo_vllm import EXTENSION, PROTOCOL
from megatron_grpo.engines.vllm.protocol import ROUTE
from megatron_grpo.engines.vllm.server import Server
from megatron_grpo.errors import InputError
from megatron_grpo.models.families import BORROWED, load_config

logger = logging.getLogger(__name__)

_SUPPORTED_RELEASES = ("0.32", "0.33", "0.34", "0.35", "0.36")
# A sync replaces the weights, so any checkpoint will do that computes the same function of them.
_ARCHITECTURE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "rms_norm_eps",
    "rope_parameters",
    "attention_bias",
    "tie_word_embeddings",
    "num_experts",
    "num_local_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "norm_topk_prob",
    "shared_intermediate_size",
    "position_embedding_type",
    "embedding_multiplier",
    "residual_multiplier",
    "attention_multiplier",
    "logits_scaling",
    "hidden_activation",
    "layer_types",
    "sliding_window",
    "no_rope_layers",
    "query_pre_attn_scalar",
    "swiglu_limit",
    "n_routed_experts",
    "n_shared_experts",
    "n_group",
    "topk_group",
    "routed_scaling_factor",
    "first_k_dense_replace",
    "kv_lora_rank",
    "linear_num_value_heads",
)
_PLAIN_CACHES = ("auto", "bfloat16", "float16")
_ADVICE = "`megatron-grpo serve CONFIG` starts a server with the right settings"


@dataclass(frozen=True)
class ServerFeatures:
    has_plugin: bool
    max_gap: float  # how far its log-probs may be from the trainer's, with the same weights
    has_lora: bool


async def check_server(server: Server, settings: VllmConfig, context: EngineContext) -> ServerFeatures:
    """Return what the server offers, or raise if it does not fit the run."""
    version = (await _get(server, "/version", "it does not look like vLLM")).get("version", "")
    if ".".join(version.split(".")[:2]) not in _SUPPORTED_RELEASES:
        logger.warning("%s is vLLM %s; supported are %s", server, version, ", ".join(_SUPPORTED_RELEASES))
    info = await _get(server, "/server_info?config_format=json", "start it with VLLM_SERVER_DEV_MODE=1")
    try:
        config = info["vllm_config"]
        has_plugin = config["parallel_config"]["worker_extension_cls"] == EXTENSION
        experts_on_cpu = config["parallel_config"]["is_moe_model"] and config["device_config"]["device"] == "cpu"
        problems = await _model_problems(server, config["model_config"], has_plugin, context)
        problems += _setting_problems(config, settings, context)
        features = ServerFeatures(has_plugin, _max_gap(config), bool(config.get("lora_config")))
    except (LookupError, TypeError) as error:
        raise InputError(f"{server} (vLLM {version}) describes itself in an unknown way: {error!r}") from None
    if settings.transport in ("broadcast", "shared") and not has_plugin:
        problems.append(f"it lacks the plug-in that vllm.transport: {settings.transport} needs")
    if experts_on_cpu and not has_plugin:
        problems.append("without our plug-in, vLLM's CPU backend corrupts experts that it reloads")
    status = (await server.ask("GET", ROUTE)).status  # 405 if it exists; an empty POST would log an error
    if status == HTTPStatus.NOT_FOUND:
        problems.append("it needs --enable-scale-out")
    elif status == HTTPStatus.UNAUTHORIZED:
        problems.append("it wants an API key; set VLLM_API_KEY")
    if problems:
        advice = f"\n{_ADVICE}" if settings.urls else ""
        raise InputError(f"{server} does not fit this run:" + "".join(f"\n  {line}" for line in problems) + advice)
    return features


async def _get(server: Server, path: str, remedy: str) -> dict[str, Any]:
    response = await server.ask("GET", path)
    try:
        if response.is_success and isinstance(body := json.loads(response.content), dict):
            return body
    except ValueError:
        pass
    raise InputError(f"{server} answered {path} with {response}; {remedy}. {_ADVICE}")


async def _model_problems(
    server: Server, served: dict[str, Any], has_plugin: bool, context: EngineContext
) -> list[str]:
    model = _read_config(str(context.model_folder))
    if model["model_type"] == "gpt_oss" and not has_plugin:
        return ["it lacks our plug-in, and vLLM's own reload leaves gpt-oss's experts as they were"]
    if not model.get("rope_interleave", True):
        return ["vLLM ignores the model's rope_interleave, which is false; set rollout.engine=torch"]
    if has_plugin:
        worker = (await server.call_plugin("describe"))[0]
        if worker["protocol"] != PROTOCOL:
            return ["it has the plug-in of another megatron-grpo version"]
        if served.get("config_format") == "mistral" or "model_type" not in worker["model"]:
            return [f"it reads {served['model']} in Mistral's format; start it with {' '.join(HUB_FORMAT)}"]
        theirs = _comparable(worker["model"])
        # vLLM changes this field when a checkpoint also stores its tied head, and then ties the two all the same.
        if served.get("word_embeddings_untied_by_checkpoint"):
            theirs["tie_word_embeddings"] = True
    else:
        try:  # a stock server tells only where its model came from
            theirs = await asyncio.to_thread(_read_config, served["model"]) | served["hf_overrides"]
        except (OSError, ValueError):
            logger.warning("Cannot read %s, so cannot check that %s has the run's model", served["model"], server)
            theirs = {}
    if _has_quantized_checkpoint(served, theirs):
        return [
            f"it {'loaded' if theirs else 'seems to have loaded'} a quantized checkpoint ({served['model']}), whose "
            "scales a sync cannot set; start it from the unquantized model. With --quantization=fp8_per_block or the "
            "like, vLLM then quantizes each update"
        ]
    differences = [
        f"{key} is {theirs[key]}, not {model[key]}"
        for key in _ARCHITECTURE
        if key in theirs and key in model and theirs[key] != model[key]
    ]
    return [f"it serves another model ({served['model']}): {'; '.join(differences)}"] if differences else []


def _has_quantized_checkpoint(served: dict[str, Any], checkpoint: dict[str, Any]) -> bool:
    """`checkpoint` is the served model's config.json, or empty if that cannot be read."""
    method = served.get("quantization") or ""
    if checkpoint:
        return bool(checkpoint.get("quantization_config")) or method.startswith("modelopt")  # it has a file of its own
    return bool(method) and not served.get("quantization_config")  # vLLM fills that in if it quantizes as it loads


def _read_config(model: str) -> dict[str, Any]:
    config = (
        load_config(Path(model)) if Path(model).is_dir() else AutoConfig.from_pretrained(model, trust_remote_code=False)
    )
    return _comparable(json.loads(config.to_json_string()))


def _comparable(config: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the text model's fields at the top, and without what vLLM changes as it loads."""
    fields = (config.get("text_config") or {}) | config
    fields["model_type"] = BORROWED.get(fields["model_type"], fields["model_type"])
    if rope := fields.get("rope_parameters"):
        fields["rope_parameters"] = {
            key: "yarn" if value == "deepseek_yarn" else value
            for key, value in rope.items()
            if not key.startswith("mrope_")  # these place images, and vLLM drops them for a model with no tower
        }
    return fields


def _setting_problems(config: dict[str, Any], settings: VllmConfig, context: EngineContext) -> list[str]:
    served, problems = config["model_config"], []
    if served["logprobs_mode"] != "processed_logprobs":
        problems.append("it needs --logprobs-mode=processed_logprobs, or its log-probs ignore the temperature")
    if served["dtype"] != str(context.dtype):
        problems.append(f"its dtype is {served['dtype']}, and the trainer's {context.dtype}".replace("torch.", ""))
    if served["max_model_len"] < context.max_tokens:
        problems.append(
            f"its --max-model-len is {served['max_model_len']}, and the run needs {context.max_tokens} "
            "(with an agent, agent.max_context_tokens sets that)"
        )
    if context.routed and not config["aux_output_config"]["enable_return_routed_experts"]:
        problems.append("algorithm.router_replay=sampler needs it started with --enable-return-routed-experts")
    tower = served.get("multimodal_config")
    has_tower = tower and not tower.get("language_model_only")
    if has_tower and not context.serves_images:
        problems.append("it needs --language-model-only, or else the run needs vllm.images=true to sync its tower")
    elif context.serves_images and not has_tower:
        problems.append("the run has images, and it has no vision tower; start it without --language-model-only")
    elif has_tower and tower.get("mm_device_do_normalize"):
        problems.append("it needs --no-mm-device-do-normalize, as the pixels that it gets are normalised already")
    elif has_tower and not _keeps_pixels(tower, config["parallel_config"]):
        problems.append("for images it needs one API server, and its default --mm-processor-cache-type, above 0 GiB")
    if config["parallel_config"]["data_parallel_size"] > 1:
        problems.append("it is data-parallel; start one server for each replica, and list them all in vllm.urls")
    if settings.colocate and context.device.type == "cuda" and not served["enable_sleep_mode"]:
        problems.append("vllm.colocate needs it started with --enable-sleep-mode")
    return problems


def _keeps_pixels(tower: dict[str, Any], parallel: dict[str, Any]) -> bool:
    """Whether a request may name an image that an earlier one brought."""
    has_cache = tower["mm_processor_cache_gb"] > 0 and tower["mm_processor_cache_type"] == "lru"
    return bool(has_cache and parallel.get("_api_process_count", 1) == 1)


def _max_gap(config: dict[str, Any]) -> float:
    """Return a limit well above the server's healthy gap in log-probs, and well below a corrupted model's."""
    served = config["model_config"]
    if served.get("quantization") or config.get("cache_config", {}).get("cache_dtype", "auto") not in _PLAIN_CACHES:
        return 1.5
    # A GPU's float32 kernels may round to TF32, and rounding can send a token to another expert.
    is_exact = served["dtype"] == "torch.float32" and config["device_config"]["device"] == "cpu"
    return 0.02 if is_exact and not config["parallel_config"]["is_moe_model"] else 0.4
