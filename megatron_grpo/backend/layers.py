"""Our layers inside Megatron's GPT: modules that hold a rank's share of a layer's table."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from megatron_grpo.backend.forest import Forest
from megatron_grpo.backend.recompute import run_layer
from megatron_grpo.kernels.layers.packed import Packed
from megatron_grpo.models import Architecture
from megatron_grpo.models.layers.site import ResidualStream
from megatron_grpo.models.lora import Adapter, LayerAdapter
from megatron_grpo.models.packing import Packing, packing_of
from megatron_grpo.models.sharding import EMBEDDING, FINAL_NORM, HEAD, shard_of
from megatron_grpo.models.weights import Role, Shape
from megatron_grpo.parallel.ranks import Ranks


class WeightHolder(torch.nn.Module):
    """A weight, and perhaps a bias, that our own code computes with."""

    def hold(self, name: str, shape: Shape, role: Role, config: Any) -> None:
        parameter = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
        # These tell Megatron over which ranks to sum the gradient: the experts' replicas, and under SP all TP ranks.
        vars(parameter)["allreduce"] = not role.is_expert_sharded
        vars(parameter)["sequence_parallel"] = role is Role.WHOLE and config.sequence_parallel
        self.register_parameter(name, parameter)

    def forward(self) -> "WeightHolder":
        """Call it before each use, as an overlapped gather of the weights waits in a module's hook."""
        return self


class PackedHolder(WeightHolder):
    """A quantized weight. Its parameter is plain bytes, which can be moved, parked and shared as any other."""

    def __init__(self, packing: Packing) -> None:
        super().__init__()
        self._packing = packing
        self.packed_bytes = torch.nn.Parameter(torch.empty(packing.size, dtype=torch.uint8), requires_grad=False)

    @cached_property
    def weight(self) -> Packed:
        """First read once the module is on its device."""
        return self._packing.view(self.packed_bytes.detach())


class LayerModule(torch.nn.Module):
    """One layer's parameters on this rank. Megatron's block builds it, and `PipelineChunk` calls it."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        vp_stage: int | None,
        model: Architecture,
        adapter: Adapter | None,
        ranks: Ranks,
        **unused: Any,
    ) -> None:
        super().__init__()
        self.layer_number = layer_number + get_transformer_layer_offset(config, vp_stage, ranks.place.pipeline)
        self.index, self.config = self.layer_number - 1, config
        self.layer = layer = model.layers[self.index]
        self.constants: dict[str, torch.Tensor] = {}
        self.adapter = adapter.layers[self.index] if adapter else LayerAdapter(())
        self.initial_factors: dict[str, torch.Tensor] = {}  # for the KL reference; empty if the adapter began as 0
        # Megatron's and Transformer Engine's linear layers take only plain weights.
        has_te = config.transformer_impl == "transformer_engine" and not model.quantization
        can_fuse = has_te and not layer.norm.centered
        # The norms that Transformer Engine computes in the linear layer after them. An adapter needs their output.
        self.fused_norms = {
            f"before_{name}": block.sole_reader
            for name, block in layer.blocks.items()
            if can_fuse and block.sole_reader and block.sole_reader not in self.adapter.by_module
        }
        # Without Megatron's linear layers, a projection is the embedded engine's own, and gives the same bits.
        self.has_megatron_linears = has_te or (ranks.layout.tensor > 1 and not model.quantization)
        self.parts = torch.nn.ModuleDict()
        for key, weight in layer.table.items():
            module, _, attribute = key.partition(".")
            shape = shard_of(f"layers.{self.index}.{key}", model, ranks.layout, ranks.rank).shape
            if packing := packing_of(f"layers.{self.index}.{key}", model, ranks.layout):
                self.parts[module] = PackedHolder(packing)
            elif self.has_megatron_linears and weight.role in (Role.COLUMN, Role.ROW):
                if attribute == "weight":
                    self.parts[module] = self._linear(module, shape, weight.role)
            elif module not in self.fused_norms:
                if module not in self.parts:
                    self.parts[module] = WeightHolder()
                if isinstance(holder := self.parts[module], WeightHolder):  # a row layer has made its own bias
                    holder.hold(attribute, shape, weight.role, config)
        self.factors = torch.nn.ModuleDict()
        if adapter:
            for key, weight in self.adapter.table.items():
                self.factors[key.removesuffix(".weight")] = holder = WeightHolder()
                shard = adapter.shard_of(f"layers.{self.index}.{key}", ranks.layout, ranks.rank)
                holder.hold("weight", shard.shape, weight.role, config)

    def adapter_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        return ((f"layers.{self.index}.{key}", factor) for key, factor in self.factors.named_parameters())

    def keep_initial_factors(self) -> None:
        factors = self.factors.named_parameters()
        self.initial_factors = {key.removesuffix(".weight"): factor.detach().clone() for key, factor in factors}

    def table_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        for key in self.layer.table:
            module, _, attribute = key.partition(".")
            if module in self.fused_norms:
                module, attribute = self.fused_norms[module], "layer_norm_weight"
            elif attribute == "weight" and isinstance(self.parts[module], PackedHolder):
                attribute = "packed_bytes"
            yield f"layers.{self.index}.{key}", getattr(self.parts[module], attribute)

    def packed_weights(self) -> Iterator[tuple[str, Packed]]:
        for module, part in self.parts.items():
            if isinstance(part, PackedHolder):
                yield f"layers.{self.index}.{module}.weight", part.weight

    def forward(self, stream: ResidualStream, forest: Forest) -> ResidualStream:
        return run_layer(self, stream, forest)

    def _linear(self, module: str, shape: Shape, role: Role) -> torch.nn.Module:
        (outputs, inputs), config = shape, self.config
        column, row = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
        if config.transformer_impl == "transformer_engine":
            from megatron.core.extensions import transformer_engine as te

            has_norm = module in self.fused_norms.values()
            column, row = (
                te.TELayerNormColumnParallelLinear if has_norm else te.TEColumnParallelLinear,
                te.TERowParallelLinear,
            )
        group = parallel_state.get_tensor_model_parallel_group()
        options = {"config": config, "init_method": config.init_method, "is_expert": False, "tp_group": group}
        options |= {"bias": f"{module}.bias" in self.layer.table, "skip_bias_add": False}
        if role is Role.COLUMN:
            return column(inputs, outputs * group.size(), gather_output=False, **options)
        return row(inputs * group.size(), outputs, input_is_parallel=True, **options)


class PipelineChunk(GPTModel):
    """A pipeline chunk that leaves positions to its layers, and stops short of the logits."""

    def __init__(self, *args: Any, model: Architecture, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._model = model
        if self.post_process:
            self.final_norm = WeightHolder()
            self.final_norm.hold("weight", (model.hidden_size,), Role.WHOLE, self.config)
            # Registered last, as an overlapped gather expects modules in the order of their use.
            self.output_layer = self._modules.pop("output_layer")
            # The fused head projects. The layer is still called, as that gather waits in its hook.
            self.output_layer.forward = lambda hidden: hidden

    @property
    def head_weight(self) -> torch.Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    def table_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Yield the model's parameters, under the names that `shard_of` takes."""
        if self.pre_process:
            yield EMBEDDING, self.embedding.word_embeddings.weight
        for layer in self.decoder.layers:
            yield from layer.table_parameters()
        if self.post_process:
            yield FINAL_NORM, self.final_norm.get_parameter("weight")
            if self.output_layer.weight is not None:  # a tied head has a copy only on another stage
                yield HEAD, self.output_layer.weight

    def forward(self, forest: Forest) -> torch.Tensor:
        """Return [rows, 1, H]: the next stage's input or, on the last stage, the normed hidden states."""
        images = forest.placed_features(self.decoder.layers[0].index, self.config.params_dtype)
        if self.pre_process:
            hidden = self._model.scale_embeddings(self.embedding(forest.tokens[None], None)).squeeze(1)
            hidden = images.embed(hidden) if images else hidden
            if torch.is_grad_enabled() and not hidden.requires_grad:
                hidden = hidden.detach().requires_grad_()  # after a frozen embedding, recomputation would skip backward
        else:
            hidden = self.decoder.input_tensor.squeeze(1)
        stream = ResidualStream(hidden)
        for layer in self.decoder.layers:  # Megatron's own loop passes only one tensor on
            stream = layer(stream, forest)
            stream = images.after_layer(layer.index, stream) if images else stream
        forest.handed.clear()  # recomputation refers to the forest, and a cycle through the graph would never be freed
        if not self.post_process:
            return stream.total().unsqueeze(1)
        _, normed = forest.kernels.add_norm(*stream, self.final_norm().weight, self._model.final_norm)
        return self.output_layer(normed.unsqueeze(1))
