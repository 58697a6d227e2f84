"""Transformers' own layers, run one at a time, so that a model of any depth fits on one device."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
import transformers
from torch.overrides import TorchFunctionMode

from megatron_grpo.models import ModelSource
from megatron_grpo.models.families import load_config
from megatron_grpo.records import Choices
from megatron_grpo.verify.plain.imports import import_without_kernels


class RouterOutput(NamedTuple):
    probabilities: torch.Tensor  # [tokens, experts]
    preferred: torch.Tensor  # [tokens, per token], what the router would have chosen


@dataclass
class Trace:
    """One sequence's way through the model. What grows with the depth is kept on the host."""

    ids: torch.Tensor
    # [its first tokens, layers with experts, per token]. Routers follow it, as rounding alone can change a choice.
    routing: torch.Tensor | None = None
    states: list[torch.Tensor] = field(default_factory=list)  # each layer's input, and the last one's output
    arguments: list[dict[str, Any]] = field(default_factory=list)  # of each layer, such as its mask and rope
    routers: list[RouterOutput] = field(default_factory=list)  # of each layer with experts
    state_gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    router_gradients: torch.Tensor | None = None  # of the loss, directly: [layers with experts, tokens, experts]

    @classmethod
    def of(cls, prompt: Iterable[int], completion: Iterable[int], routing: Choices | None) -> Self:
        return cls(torch.tensor([*prompt, *completion]).long(), None if routing is None else torch.from_numpy(routing))


class _LayerStandIn(torch.nn.Module):
    """Takes a layer's place, so that transformers' model shows what it would pass to that layer."""

    def forward(self, hidden_states: torch.Tensor, **arguments: Any) -> torch.Tensor:
        self.hidden_states, self.arguments = hidden_states, arguments
        return hidden_states


class PlainModel:
    """The embedding, the last norm and the head stay loaded. A layer's weights are read whenever it runs."""

    def __init__(
        self, source: ModelSource, weights_dtype: torch.dtype, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._source, self._weights_dtype, self._device = source, weights_dtype, device
        self._model, self._constants, self._dtype = source.architecture, source.constants, dtype
        self._changes = source.adapter.changes if source.adapter else {}
        config = load_config(source.folder).get_text_config()
        config.tie_word_embeddings = self._model.tied  # beside a vision tower, the outer config says
        import_without_kernels(config.model_type)
        with torch.device("meta"):
            network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
        self._layers = network.eval().model.layers
        for module in self._layers.modules():
            if isinstance(module, torch.nn.Conv1d):  # in float64, a CPU would take its channels one by one
                module.float()
        network.model.layers = torch.nn.ModuleList(_LayerStandIn() for _ in self._layers)
        self._ends = network.to_empty(device=device)
        self._ends.tie_weights()
        for module in self._ends.modules():
            if list(module.buffers(recurse=False)):  # rope's frequencies, and Gemma's embedding scale
                self._ends._init_weights(module)
        self._logits_scaling = config.logits_scaling if config.model_type.startswith("granite") else 1.0
        self.scale_weights(1.0)

    def scale_weights(self, factor: float) -> None:
        """From here on, the trained weights are this multiple of the source's. It drops all gradients."""
        self._factor = factor
        self._read_factor = lru_cache(4)(self._read)  # a layer's experts ask for the same stacks
        self._ends.zero_grad()
        self._fill(self._ends, "")

    def weight(self, name: str) -> torch.Tensor:
        """The named weight, with what an adapter adds to it."""
        if change := self._changes.get(name):
            left, right = change.factors(self._read_factor)
            return self._read(name) + change.scale * left @ right
        return self._read(name)

    @torch.no_grad()
    def forward(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            trace.states = [self._embed(trace.ids).cpu()]
            trace.arguments = [stand_in.arguments for stand_in in self._ends.model.layers]
        for index in range(len(self._layers)):
            with self._loaded(index):
                for trace in traces:
                    output, routers = self._run(index, trace, trace.states[index].to(self._device))
                    trace.states.append(output.cpu())
                    trace.routers += [RouterOutput(*(each.cpu() for each in routed)) for routed in routers]

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        return self._ends.lm_head(self._ends.model.norm(states.to(self._device))) / self._logits_scaling

    def backward(self, traces: Sequence[Trace]) -> dict[str, torch.Tensor]:
        """From the gradients of the last states, back to the embedding. Returns the gradients outside the layers."""
        for index in reversed(range(len(self._layers))):
            self.layer_gradients(index, traces)
        embedded = torch.cat([self._embed(trace.ids) for trace in traces])
        embedded.backward(torch.cat([trace.state_gradients[0] for trace in traces]).to(self._device))
        return self._gradients(self._ends, "")

    def layer_gradients(self, index: int, traces: Sequence[Trace]) -> dict[str, torch.Tensor]:
        """A step of `backward`. All layers' gradients would not fit, so call it again for those that you need."""
        with self._loaded(index) as layer:
            for trace in traces:
                states = trace.states[index].to(self._device).detach().requires_grad_()
                output, routers = self._run(index, trace, states)
                total = (output * trace.state_gradients[index + 1].to(output)).sum()
                if routers and trace.router_gradients is not None:
                    slopes = trace.router_gradients[self._model.expert_layers.index(index)]
                    total = total + (routers[0].probabilities * slopes.to(output)).sum()
                total.backward()
                assert states.grad is not None
                trace.state_gradients[index] = states.grad.cpu()
            gradients = self._gradients(layer, f"model.layers.{index}.")
        return self._adapter_gradients(gradients) if self._changes else gradients

    def _read(self, name: str) -> torch.Tensor:
        """The named weight, rounded as the trainer's is."""
        stored, adapter = self._source.read(name).to(self._device), self._source.adapter
        if name in self._constants:
            return stored
        factor = self._factor if not adapter or name in adapter.shapes else 1.0
        return (stored.to(self._weights_dtype) * factor).to(self._dtype)

    def _adapter_gradients(self, merged: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The adapter's gradients, by the chain rule from those of the merged weights."""
        factors: dict[str, torch.Tensor] = {}
        for name, gradient in merged.items():
            if change := self._changes.get(name):
                for factor in {change.a_name, change.b_name} - factors.keys():
                    factors[factor] = self._read(factor).clone().requires_grad_()
                left, right = change.factors(factors.__getitem__)
                (change.scale * left @ right).backward(gradient.to(left))
        return {name: factor.grad for name, factor in factors.items() if factor.grad is not None}

    def _embed(self, ids: torch.Tensor) -> torch.Tensor:
        self._ends.model(ids[None].to(self._device), use_cache=False)
        return self._ends.model.layers[0].hidden_states[0]

    def _run(self, index: int, trace: Trace, states: torch.Tensor) -> tuple[torch.Tensor, list[RouterOutput]]:
        """The layer's output, and what its router did if it has one."""
        layer, expert_layers = self._layers[index], self._model.expert_layers
        if index not in expert_layers:
            return layer(states[None], **trace.arguments[index])[0], []
        given = None if trace.routing is None else trace.routing[:, expert_layers.index(index)].to(self._device)
        with following_routing(layer.mlp, given) as routers:
            return layer(states[None], **trace.arguments[index])[0], routers

    @contextmanager
    def _loaded(self, index: int) -> Iterator[Any]:
        layer = self._layers[index].to_empty(device=self._device)
        self._fill(layer, f"model.layers.{index}.")
        yield layer
        layer.zero_grad()
        layer.to_empty(device="meta")

    def _fill(self, module: torch.nn.Module, prefix: str) -> None:
        for local_name, stacked in module.state_dict().items():
            for name, tensor in self._by_hub_name(prefix + local_name, stacked):
                tensor.copy_(self.weight(name))

    def _gradients(self, module: Any, prefix: str) -> dict[str, torch.Tensor]:
        parameters = module.named_parameters()
        return dict(pair for name, each in parameters for pair in self._by_hub_name(prefix + name, each.grad))

    def _by_hub_name(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Views of the tensor, under the hub's names. Transformers stacks experts that the hub mostly stores apart."""
        is_head = name == "lm_head.weight"
        name = self._model.head_name if is_head else self._model.names.trunk + name.removeprefix("model.")
        if name in self._source.weights.tensors:
            yield name, tensor
            return
        prefix, _, stacked = name.partition(".experts.")
        parts = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{prefix}.experts.{expert}.{part}.weight", rows


@contextmanager
def following_routing(mlp: Any, given: torch.Tensor | None) -> Iterator[list[RouterOutput]]:
    """Make the router of `mlp` take the `given` experts, which may be for only the first tokens.

    It still weighs them with its own code. The list gets an entry when `mlp` runs.
    """
    router = mlp.router if hasattr(mlp, "router") else mlp.gate
    seen: list[RouterOutput] = []

    def keep(module: Any, args: Any, output: Any) -> None:
        logits = torch.nn.functional.linear(
            args[0].flatten(0, -2), router.weight.to(args[0]), getattr(router, "bias", None)
        )
        scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(1)
        seen.append(RouterOutput(scores / scores.sum(1, keepdim=True), choice.preferred))

    with _GivenChoice(len(router.weight), given) as choice, mlp.register_forward_hook(keep):
        yield seen


class _GivenChoice(TorchFunctionMode):
    """Steps in at the one `topk` that is over all experts."""

    def __init__(self, experts: int, given: torch.Tensor | None) -> None:
        super().__init__()
        self._experts, self._given = experts, given

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function is not torch.topk or args[0].shape[1:] != (self._experts,):
            return result
        self.preferred = chosen = result.indices
        if self._given is not None:
            chosen = torch.cat([self._given.long(), chosen[len(self._given) :]])
        return args[0].gather(1, chosen), chosen
