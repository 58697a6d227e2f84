"""Transformers' own layers, run one at a time, so that a model of any depth fits on one device."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

from megatron_grpo.models import ModelSource


@dataclass
class Trace:
    """One sequence's way through the model. What grows with the depth is kept on the host."""

    ids: torch.Tensor
    # [its first tokens, layers, experts for each token]. Routers follow it, as rounding alone can change a choice.
    routing: torch.Tensor | None = None
    states: list[torch.Tensor] = field(default_factory=list)  # each layer's input, and the last one's output
    routers: list[torch.Tensor] = field(default_factory=list)  # each layer's probabilities, [tokens, experts]
    state_gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    router_gradients: torch.Tensor | None = None  # of the loss, directly: [layers, tokens, experts]


class LayerwiseModel:
    """The embedding, the last norm and the head stay loaded. A layer's weights are read whenever it runs."""

    def __init__(
        self, source: ModelSource, weights_dtype: torch.dtype, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._source, self._weights_dtype, self._device = source, weights_dtype, device
        config = transformers.AutoConfig.from_pretrained(source.folder)
        with torch.device("meta"):
            # Given no mask, `sdpa` is causal.
            network = transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, attn_implementation="sdpa", experts_implementation="eager"
            ).eval()
        self._layers, network.model.layers = network.model.layers, torch.nn.ModuleList()
        self._ends = network.to_empty(device=device)
        self._ends.tie_weights()
        self._ends.model.rotary_emb = type(network.model.rotary_emb)(config).to(device)
        # Granite applies these two outside its modules.
        self._embedding_multiplier = getattr(self._ends.model, "embedding_multiplier", 1.0)
        self._logits_scaling = config.logits_scaling if config.model_type.startswith("granite") else 1.0
        self.scale_weights(1.0)

    def scale_weights(self, factor: float) -> None:
        """From here on, the weights are this multiple of the source's. It drops all gradients."""
        self._factor = factor
        self._ends.zero_grad()
        self._fill(self._ends, "")

    def weight(self, name: str) -> torch.Tensor:
        """Rounded as the trainer's are."""
        return self._source.read(name, (slice(None),)).to(self._device).to(self._weights_dtype) * self._factor

    @torch.no_grad()
    def forward(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            trace.states = [self._embed(trace.ids).cpu()]
        for index in range(len(self._layers)):
            with self._loaded(index):
                for trace in traces:
                    output, routers = self._run(index, trace, trace.states[index].to(self._device))
                    trace.states.append(output.cpu())
                    trace.routers += [probabilities.cpu() for probabilities in routers]

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._ends.lm_head(self._ends.model.norm(states.to(self._device))) / self._logits_scaling

    def backward(self, traces: Sequence[Trace]) -> dict[str, torch.Tensor]:
        """From the gradients of the last states, back to the embedding. Returns the gradients outside the layers."""
        for index in reversed(range(len(self._layers))):
            self.layer_gradients(index, traces)
        embedded = self._embed(torch.cat([trace.ids for trace in traces]))
        embedded.backward(torch.cat([trace.state_gradients[0] for trace in traces]).to(self._device))
        return _gradients(self._ends, "")

    def layer_gradients(self, index: int, traces: Sequence[Trace]) -> dict[str, torch.Tensor]:
        """A step of `backward`. All layers' gradients would not fit, so call it again for those that you need."""
        with self._loaded(index) as layer:
            for trace in traces:
                states = trace.states[index].to(self._device).detach().requires_grad_()
                output, routers = self._run(index, trace, states)
                total = (output * trace.state_gradients[index + 1].to(output)).sum()
                if trace.router_gradients is not None:
                    total = total + (routers[0] * trace.router_gradients[index].to(output)).sum()
                total.backward()
                assert states.grad is not None
                trace.state_gradients[index] = states.grad.cpu()
            return _gradients(layer, f"model.layers.{index}.")

    def _embed(self, ids: torch.Tensor) -> torch.Tensor:
        return self._ends.model.embed_tokens(ids.to(self._device)) * self._embedding_multiplier

    def _run(self, index: int, trace: Trace, states: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The layer's output, and the probabilities of its router if it has one."""
        layer, routers = self._layers[index], []

        def follow_the_trace(router: Any, args: Any, output: Any) -> Any:
            routers.append(probabilities := (args[0] @ router.weight.T).softmax(1))
            if trace.routing is None:
                return output
            chosen = torch.cat([trace.routing[:, index].to(self._device), output[2][len(trace.routing) :]])
            gates = probabilities.gather(1, chosen)
            return output[0], gates / gates.sum(1, keepdim=True) if router.norm_topk_prob else gates, chosen

        with ExitStack() as hooks:
            if self._source.architecture.experts:
                hooks.enter_context(layer.mlp.gate.register_forward_hook(follow_the_trace))
            rotation = self._ends.model.rotary_emb(states, torch.arange(len(states), device=self._device)[None])
            return layer(states[None], position_embeddings=rotation)[0], routers

    @contextmanager
    def _loaded(self, index: int) -> Iterator[Any]:
        layer = self._layers[index].to_empty(device=self._device)
        self._fill(layer, f"model.layers.{index}.")
        yield layer
        layer.zero_grad()
        layer.to_empty(device="meta")

    def _fill(self, module: torch.nn.Module, prefix: str) -> None:
        for stored_name, parameter in module.named_parameters():
            for name, tensor in _by_hub_name(prefix + stored_name, parameter.data):
                tensor.copy_(self.weight(name))


def _gradients(module: Any, prefix: str) -> dict[str, torch.Tensor]:
    return dict(pair for name, each in module.named_parameters() for pair in _by_hub_name(prefix + name, each.grad))


def _by_hub_name(name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """Views. Transformers stacks a layer's experts, where the hub stores each apart."""
    prefix, _, stacked = name.partition(".experts.")
    if not stacked:
        yield name, tensor
        return
    parts = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
    for expert, matrix in enumerate(tensor):
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
            yield f"{prefix}.experts.{expert}.{part}.weight", rows
