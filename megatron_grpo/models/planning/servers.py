"""Estimate what each GPU of a vLLM server holds."""

from megatron_grpo.config import Config
from megatron_grpo.models.architecture import Architecture
from megatron_grpo.models.planning.stage import element_size, frozen_tower


def server_memory(model: Architecture, config: Config, prompt_tokens: int) -> tuple[int, int]:
    """Return the bytes on each GPU of a vLLM server: the weights, and the least KV cache with which it starts."""
    size, tensor = element_size(config.model, on_gpu=True), config.vllm.tensor
    per_token = sum(layer.mixer.served_cache(tensor) for layer in model.layers)
    tokens = prompt_tokens + config.longest_completion
    contexts = [agent.max_context_tokens or model.max_positions for agent in config.agents.values()]
    tokens = max(contexts if len(contexts) == len(config.data.source_names) else [tokens, *contexts])
    weights = size * (model.parameter_count + frozen_tower(model)) // tensor
    return weights, size * per_token * tokens + model.state_bytes // tensor


def layerwise_reload_memory(model: Architecture, config: Config, senders: int) -> int:
    """Return the bytes on a server's GPU: a layer's experts from each sender, and its share of a new layer."""
    held = max((3 * layer.experts.count * layer.experts.width for layer in model.kinds if layer.experts), default=0)
    held *= model.hidden_size * element_size(config.model, on_gpu=True)
    return min(senders, len(model.expert_layers)) * held + held // config.vllm.tensor
