"""Transformers' own layers, run one at a time, so that a model of any depth fits on one device."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
import transformers
from torch.overrides import TorchFunctionMode

from megatron_grpo.chat.image_processor import ImageProcessor
from megatron_grpo.images import PlacedImage
from megatron_grpo.models import ModelSource
from megatron_grpo.models.families import load_config
from megatron_grpo.models.vision.tower import stored_names
from megatron_grpo.records import Choices

# What Gemma 4's layers take beside their input: under a layer's index its per-layer embedding, and under a type of
# layer the keys and values that an earlier one has stored.
_Handed = dict[int | str, torch.Tensor]


class RouterOutput(NamedTuple):
    probabilities: torch.Tensor  # [tokens, experts]
    preferred: torch.Tensor  # [tokens, per token], what the router would have chosen


@dataclass
class Trace:
    """One sequence's way through the model. What grows with the depth is kept on the host."""

    ids: torch.Tensor
    # [its first tokens, layers with experts, per token]. Routers follow it, as rounding alone can change a choice.
    routing: torch.Tensor | None = None
    images: Sequence[PlacedImage] = ()
    states: list[torch.Tensor] = field(default_factory=list)  # each layer's input, and the last one's output
    arguments: list[dict[str, Any]] = field(default_factory=list)  # of each layer, such as its mask and rope
    handed: list[_Handed] = field(default_factory=list)  # to each layer
    handed_gradients: dict[int, _Handed] = field(default_factory=dict)
    routers: list[RouterOutput] = field(default_factory=list)  # of each layer with experts
    state_gradients: dict[int, torch.Tensor] = field(default_factory=dict)
    router_gradients: torch.Tensor | None = None  # of the loss, directly: [layers with experts, tokens, experts]

    def gradient_of(self, key: int | str) -> torch.Tensor:
        """Sum that of a handed tensor over the layers that read it."""
        return sum((each[key] for each in self.handed_gradients.values() if key in each), torch.zeros(()))

    @classmethod
    def of(
        cls,
        prompt: Iterable[int],
        completion: Iterable[int],
        routing: Choices | None,
        images: Sequence[PlacedImage] = (),
    ) -> Self:
        ids = torch.tensor([*prompt, *completion]).long()
        return cls(ids, None if routing is None else torch.from_numpy(routing), images)


class _LayerStandIn(torch.nn.Module):
    """Takes a layer's place, so that transformers' model shows what it would pass to that layer.

    It returns zeros, so the next one's `hidden_states` are what the model adds between the two.
    """

    def forward(self, hidden_states: torch.Tensor, per_layer_input: Any = None, **arguments: Any) -> torch.Tensor:
        self.hidden_states, self.per_layer_input, self.arguments = hidden_states, per_layer_input, arguments
        return torch.zeros_like(hidden_states)


class PlainModel:
    """The tower, the embedding, the last norm and the head stay loaded. A layer's weights are read whenever it runs."""

    def __init__(
        self,
        source: ModelSource,
        weights_dtype: torch.dtype,
        dtype: torch.dtype,
        device: torch.device,
        processor: ImageProcessor | None = None,
    ) -> None:
        """Only with a `processor` does it load a tower."""
        self._source, self._weights_dtype, self._device, self._processor = source, weights_dtype, device, processor
        self._model, self._constants, self._dtype = source.architecture, source.constants, dtype
        self._changes = source.adapter.changes if source.adapter else {}
        config, vision = load_config(source.folder), self._model.vision
        config.tie_word_embeddings = self._model.tied  # beside a vision tower, either config may say so
        builder = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
        with torch.device("meta"):
            network = builder.from_config(config, dtype=dtype, experts_implementation="eager").eval()
        self._text = network.get_decoder()
        self._trunk = next(f"{name}." for name, module in network.named_modules() if module is self._text)
        self._layers, self._tower_names = self._text.layers, stored_names(source) if processor else {}
        for name, part in list(network.model.named_children()) if network.model is not self._text else ():
            if part is not self._text and not (vision and processor and name in vision.parts):
                setattr(network.model, name, None)
            elif part is not self._text:
                part.requires_grad_(bool(self._model.trained_tower))
        for module in self._layers.modules():
            if isinstance(module, torch.nn.Conv1d):  # in float64, a CPU would take its channels one by one
                module.float()
        self._text.layers = torch.nn.ModuleList(_LayerStandIn() for _ in self._layers)
        self._ends = network.to_empty(device=device)
        self._ends.tie_weights()
        for owner in self._ends.modules():
            for module in owner.modules() if isinstance(owner, transformers.PreTrainedModel) else ():
                if list(module.buffers(recurse=False)):  # rope's frequencies, and Gemma's embedding scale
                    owner._init_weights(module)
        self._text.embed_tokens.padding_idx = None  # the trainer takes a sampled pad token as any other
        self._logit_cap = getattr(self._text.config, "final_logit_softcapping", None)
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
        added = []
        for trace in traces:
            added.append([each.cpu() for each in self._embed(trace)])
            trace.states = [added[-1][0]]
            trace.arguments = [stand_in.arguments for stand_in in self._text.layers]
            embedded = self._per_layer_inputs()
            trace.handed = [{at: embedded[at].cpu()} if embedded else {} for at in range(len(self._layers))]
        for index in range(len(self._layers)):
            with self._loaded(index):
                for trace, inputs in zip(traces, added, strict=True):
                    handed = {key: each.to(self._device) for key, each in trace.handed[index].items()}
                    output, routers, stored = self._run(index, trace, trace.states[index].to(self._device), handed)
                    on_host = {key: each.cpu() for key, each in stored.items()}
                    for later in trace.handed[index + 1 :]:
                        later.update(on_host)
                    trace.states.append(sum(inputs[index + 1 : index + 2], output.cpu()))
                    trace.routers += [RouterOutput(*(each.cpu() for each in routed)) for routed in routers]

    def logits(self, states: torch.Tensor) -> torch.Tensor:
        logits = self._ends.lm_head(self._text.norm(states.to(self._device))) / self._logits_scaling
        return self._logit_cap * (logits / self._logit_cap).tanh() if self._logit_cap else logits

    def backward(self, traces: Sequence[Trace]) -> dict[str, torch.Tensor]:
        """From the gradients of the last states, back to the embedding. Returns the gradients outside the layers."""
        for index in reversed(range(len(self._layers))):
            self.layer_gradients(index, traces)
        # A row with images goes alone, as it holds the tower's activations.
        for together in ([trace for trace in traces if not trace.images], *([each] for each in traces if each.images)):
            inputs = []
            for trace in together:
                inputs += [(each, trace.state_gradients[at]) for at, each in enumerate(self._embed(trace))]
                inputs += [(each, trace.gradient_of(at)) for at, each in self._per_layer_inputs().items()]
            total = sum((each * gradient.to(each)).sum() for each, gradient in inputs)
            if isinstance(total, torch.Tensor):
                total.backward()
        return self._gradients(self._ends, "")

    def layer_gradients(self, index: int, traces: Sequence[Trace]) -> dict[str, torch.Tensor]:
        """A step of `backward`. All layers' gradients would not fit, so call it again for those that you need."""
        with self._loaded(index) as layer:
            for trace in traces:
                states = trace.states[index].to(self._device).detach().requires_grad_()
                handed = {key: x.to(self._device).detach().requires_grad_() for key, x in trace.handed[index].items()}
                output, routers, stored = self._run(index, trace, states, handed)
                total = (output * trace.state_gradients[index + 1].to(output)).sum()
                total = total + sum((each * trace.gradient_of(key).to(each)).sum() for key, each in stored.items())
                if routers and trace.router_gradients is not None:
                    slopes = trace.router_gradients[self._model.expert_layers.index(index)]
                    total = total + (routers[0].probabilities * slopes.to(output)).sum()
                total.backward()
                assert states.grad is not None
                trace.state_gradients[index] = states.grad.cpu()
                trace.handed_gradients[index] = {key: x.grad.cpu() for key, x in handed.items() if x.grad is not None}
            gradients = self._gradients(layer, f"{self._trunk}layers.{index}.")
        return self._adapter_gradients(gradients) if self._changes else gradients

    def _read(self, name: str) -> torch.Tensor:
        """The named weight, rounded as the trainer's is."""
        stored, adapter = self._source.read(name).to(self._device), self._source.adapter
        if name in self._constants:
            return stored
        is_trained = name in adapter.shapes if adapter else name not in self._source.weights.carried
        factor = self._factor if is_trained else 1.0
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

    def _embed(self, trace: Trace) -> list[torch.Tensor]:
        """The first layer's input, and what a tower adds to those of the next layers."""
        vision = self._model.vision
        inputs = {"input_ids": trace.ids[None]} if self._ends.model is self._text else self._vision_inputs(trace)
        self._ends.model(**{name: each.to(self._device) for name, each in inputs.items()}, use_cache=False)
        depth = vision.depth if vision and trace.images else 1
        return [stand_in.hidden_states[0] for stand_in in self._text.layers[:depth]]

    def _per_layer_inputs(self) -> dict[int, torch.Tensor]:
        """Return those of the last `_embed`, by layer, if the model has any."""
        inputs = enumerate(stand_in.per_layer_input for stand_in in self._text.layers)
        return {index: each for index, each in inputs if each is not None}

    def _vision_inputs(self, trace: Trace) -> dict[str, torch.Tensor]:
        """Transformers finds images by their id. With one that the row lacks, a sampled placeholder stays a token."""
        types = torch.zeros_like(trace.ids)
        for placed in trace.images:
            types[placed.places] = 1
        unused = self._ends.config.image_token_id = min(set(range(len(types) + 1)) - set(trace.ids.tolist()))
        self._ends.config.video_token_id = self._ends.config.audio_token_id = -1
        inputs = {"input_ids": trace.ids.masked_fill(types == 1, unused)[None]}
        if not trace.images:
            return inputs
        assert self._processor
        pixels = [self._processor.tower_inputs(placed.image) for placed in trace.images]
        dim = int(pixels[0]["pixel_values"].ndim == 5)  # [rows, tiles, ...]
        inputs |= {name: torch.cat([each[name] for each in pixels], dim) for name in pixels[0]}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._weights_dtype).to(self._dtype)
        named = inspect.signature(self._ends.model.forward).parameters.keys() & {"token_type_ids", "mm_token_type_ids"}
        return inputs | dict.fromkeys(named, types[None])

    def _run(
        self, index: int, trace: Trace, states: torch.Tensor, handed: _Handed
    ) -> tuple[torch.Tensor, list[RouterOutput], _Handed]:
        """The layer's output, what its router did if it has one, and the keys and values that it stored."""
        layer, expert_layers, arguments = self._layers[index], self._model.expert_layers, trace.arguments[index]
        shared = {key: tuple(each) for key, each in handed.items() if isinstance(key, str)}
        if "shared_kv_states" in arguments:
            arguments = arguments | {"shared_kv_states": shared, "per_layer_input": handed.get(index)}
        routers: list[RouterOutput] = []
        with ExitStack() as stack:
            if index in expert_layers:
                given = None if trace.routing is None else trace.routing[:, expert_layers.index(index)].to(self._device)
                routers = stack.enter_context(following_routing(layer, given))
            output = layer(states[None], **arguments)[0]
        return output, routers, {key: torch.stack(pair) for key, pair in shared.items() if key not in handed}

    @contextmanager
    def _loaded(self, index: int) -> Iterator[Any]:
        layer = self._layers[index].to_empty(device=self._device)
        self._fill(layer, f"{self._trunk}layers.{index}.")
        yield layer
        layer.zero_grad()
        layer.to_empty(device="meta")

    def _fill(self, module: torch.nn.Module, prefix: str) -> None:
        for local_name, stacked in module.state_dict().items():
            for name, tensor in self._by_hub_name(prefix + local_name, stacked):
                tensor.copy_(self.weight(name))

    def _gradients(self, module: Any, prefix: str) -> dict[str, torch.Tensor]:
        parameters = ((name, each) for name, each in module.named_parameters() if each.requires_grad)
        return dict(pair for name, each in parameters for pair in self._by_hub_name(prefix + name, each.grad))

    def _by_hub_name(self, name: str, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Views of the tensor, under the hub's names. Transformers stacks experts that the hub mostly stores apart."""
        if name.startswith(self._trunk):
            name = self._model.names.trunk + name.removeprefix(self._trunk)
        else:
            name = self._model.head_name if name == "lm_head.weight" else self._tower_names[name.removeprefix("model.")]
        if name in self._source.weights.tensors or name in self._source.weights.carried:
            yield name, tensor
            return
        prefix, _, stacked = name.partition(".experts.")
        parts = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                yield f"{prefix}.experts.{expert}.{part}.weight", rows


@contextmanager
def following_routing(layer: Any, given: torch.Tensor | None) -> Iterator[list[RouterOutput]]:
    """Make the layer's router take the `given` experts, which may be for only the first tokens.

    It still weighs them with its own code. On exit, the list has an entry for each run of the layer.
    """
    if hasattr(layer, "router"):  # Gemma 4's, which norms and scales the input of its projection
        reader = router = layer.router.proj
    else:
        reader, router = layer.mlp, layer.mlp.router if hasattr(layer.mlp, "router") else layer.mlp.gate
    seen: list[RouterOutput] = []
    probabilities = []

    def keep(module: Any, args: Any, output: Any) -> None:
        logits = torch.nn.functional.linear(
            args[0].flatten(0, -2), router.weight.to(args[0]), getattr(router, "bias", None)
        )
        scores = logits.sigmoid() if hasattr(router, "e_score_correction_bias") else logits.softmax(1)
        probabilities.append(scores / scores.sum(1, keepdim=True))

    with _GivenChoice(len(router.weight), given) as choice, reader.register_forward_hook(keep):
        yield seen
    seen += [RouterOutput(each, choice.preferred) for each in probabilities]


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
