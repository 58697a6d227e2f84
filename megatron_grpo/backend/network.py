"""This rank's slice of a model, and passes of micro-batches through Megatron's schedules."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection

from megatron_grpo.algorithm.objectives import HeadInput
from megatron_grpo.backend import workarounds
from megatron_grpo.backend.build import build_chunks, megatron_config
from megatron_grpo.backend.forest import Forest
from megatron_grpo.backend.held import HeldPrefix
from megatron_grpo.backend.layers import LayerModule, PipelineChunk
from megatron_grpo.backend.loading import load_weights
from megatron_grpo.backend.turns import ChunkTurns
from megatron_grpo.backend.vision import Features, features_of
from megatron_grpo.batching.order import Turn, turns_of
from megatron_grpo.batching.packing import MicroBatch
from megatron_grpo.config import Config
from megatron_grpo.kernels.choice import choose_kernels
from megatron_grpo.kernels.head.chunks import Softmax
from megatron_grpo.kernels.host_copies import HostPool
from megatron_grpo.kernels.transfers import upload
from megatron_grpo.models import ModelSource
from megatron_grpo.models.layers.site import Routing
from megatron_grpo.models.sharding import Shard, shard_of
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.ranks import Ranks

# Runs on the last pipeline stage, for micro-batch i. In a backward pass it returns that micro-batch's loss.
HeadFunction = Callable[[int, HeadInput], torch.Tensor]
# Maps (micro-batch, layer among those with experts, routing, its rows among those that this rank's routers see) to the
# routing to use. A layer's tiles come in order, and recomputation calls it again.
RouterWatch = Callable[[int, int, Routing, slice], Routing]


class Network:
    replays_routing = False  # a frozen model has routers of its own

    def __init__(
        self, source: ModelSource, config: Config, ranks: Ranks, dtype: torch.dtype, tower: Tower | None = None
    ) -> None:
        """`tower` is the model's own, if something else on this rank uses it too."""
        self.model, self.adapter, self.ranks = source.architecture, source.adapter, ranks
        self.tower = tower or Tower(source, config.data.processor_kwargs, dtype, ranks.device)
        self.settings = megatron_config(self.model, config.model, config.parallel, dtype)
        self._kernels = choose_kernels(config.train.kernels, ranks.device.type, dtype)
        self.chunks = build_chunks(self.model, self.adapter, self.settings, ranks)
        self._train, self.host = config.train, HostPool(ranks.device)
        self._watch: RouterWatch | None = None
        self.modules: list[Any] = list(self.chunks)  # what the schedule calls; a policy wraps them in DDP
        self.layers: list[LayerModule] = [layer for chunk in self.chunks for layer in chunk.decoder.layers]
        self.base = dict(pair for chunk in self.chunks for pair in chunk.table_parameters())  # without the adapter
        self.factors = dict(pair for layer in self.layers for pair in layer.adapter_parameters())
        self.shards: dict[str, Shard] = {
            name: shard_of(name, self.model, ranks.layout, ranks.rank) for name in self.base
        }
        if self.adapter:
            self.shards |= {name: self.adapter.shard_of(name, ranks.layout, ranks.rank) for name in self.factors}
        self._groups = ProcessGroupCollection.use_mpu_process_groups()
        self._softmax = Softmax(
            config.temperature * self.model.logit_divisor,
            self.model.vocab_size,
            self._groups.tp,
            kernels=config.train.kernels,
            float32_logits=config.model.float32_logits,
            logit_cap=self.model.logit_cap,
        )
        self.load(source)

    @torch.no_grad()
    def logprobs(
        self, batches: Sequence[MicroBatch], temperature: float | None = None, is_initial: bool = False
    ) -> list[torch.Tensor | None]:
        """The log-probs of each micro-batch's loss tokens, on the last pipeline stage, and None on the others.

        They are at the rollouts' temperature by default. The rows may be those of a model with a larger vocabulary:
        an id beyond this one's gets NaN, and as an input the last id stands in for it.
        """
        last = self.model.vocab_size - 1
        results: list[torch.Tensor | None] = [None] * len(batches)

        def keep(index: int, head: HeadInput) -> torch.Tensor:
            head = head.at(temperature) if temperature else head
            local = replace(head, targets=head.targets.clamp(max=last)).local_logprobs()
            results[index] = head.gather_loss_tokens(local.masked_fill(head.targets > last, torch.nan))
            return local.new_zeros(())

        self.run([replace(batch, tokens=batch.tokens.clamp(max=last)) for batch in batches], keep, is_initial)
        return results

    def run(
        self,
        batches: Sequence[MicroBatch],
        head_function: HeadFunction,
        is_initial: bool = False,
        features: Features | None = None,
    ) -> None:
        """Run forward, and backward if gradients are enabled. `is_initial` uses the adapter of before step 1.

        The images' `features` are the tower's, unless they are given.
        """
        features = features_of(batches, self.tower, self.ranks) if features is None else features
        layout, turns = self.ranks.layout, turns_of(batches)

        def forward(module: Any, chunk: PipelineChunk, index: int, *prefixes: Any) -> torch.Tensor:
            forest = self._forest(batches[index], index, features, is_initial, *prefixes)
            hidden = module(forest)
            if not chunk.post_process:
                return hidden
            return head_function(index, self._head_input(forest.batch, self._final_states(forest, hidden)))

        def forward_step(queue: Iterator[tuple[ChunkTurns, Turn]], module: Any) -> tuple[torch.Tensor, Callable]:
            heartbeat.beat()
            chunk, turn = next(queue)
            # The schedule only adds up the counts of tokens, for a division that we leave out.
            return chunk.take(turn), lambda loss: (loss, loss.new_zeros((), dtype=torch.int), {})

        host = self.host if self._train.recomputes_layers else None
        chunks = [
            ChunkTurns(chunk, batches, host, partial(forward, module, chunk))
            for module, chunk in zip(self.modules, self.chunks, strict=True)
        ]
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[zip(repeat(chunk), turns) for chunk in chunks],
            model=self.modules,
            num_microbatches=len(turns),
            seq_length=len(batches[0].tokens) * layout.context,  # overridden by the communicator
            micro_batch_size=1,
            forward_only=not torch.is_grad_enabled(),
            p2p_communicator=self._communicator(batches, turns) if layout.pipeline > 1 else None,
            pg_collection=self._groups,
        )
        self.host.settle()

    @contextmanager
    def watching_routers(self, watch: RouterWatch) -> Iterator[None]:
        self._watch = watch
        try:
            yield
        finally:
            self._watch = None

    def _forest(
        self,
        batch: MicroBatch,
        index: int,
        features: Features,
        is_initial: bool,
        prefixes: Sequence[HeldPrefix],
        held: HeldPrefix | None,
    ) -> Forest:
        layout, place = self.ranks.layout, self.ranks.place
        return Forest(
            batch=batch,
            model=self.model,
            kernels=self._kernels,
            device=self.ranks.device,
            context_size=layout.context,
            recompute=self._train.recompute,
            is_initial=is_initial,
            tape=batch.tape if self.replays_routing and not is_initial else None,
            watch=partial(self._watch, index) if self._watch else None,
            features=features,
            sequence_share=(place.tensor, layout.tensor) if self.settings.sequence_parallel else (0, 1),
            tile_tokens=self._train.tile_size(self.ranks.device.type == "cuda"),
            host=self.host,
            prefixes=prefixes,
            held=held,
        )

    def _final_states(self, forest: Forest, hidden: torch.Tensor) -> torch.Tensor:
        """Return those of the joined rows, as a held prefix's tokens may predict its readers' loss tokens."""
        if self.settings.sequence_parallel:
            # The head sums its input's gradient over TP itself, so backward only has to split it.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return forest.joined("final states", hidden)

    def _head_input(self, batch: MicroBatch, hidden: torch.Tensor) -> HeadInput:
        return HeadInput(
            hidden=hidden.squeeze(1).index_select(0, self._to_device(batch.predictors)),
            weight=self.chunks[-1].head_weight,
            targets=self._to_device(batch.targets),
            local_indices=self._to_device(batch.local_indices),
            loss_tokens=sum(batch.lengths),
            softmax=self._softmax,
            context_group=self._groups.cp if self.ranks.layout.context > 1 else None,
            logit_divisor=self.model.logit_divisor,
        )

    def _communicator(self, batches: Sequence[MicroBatch], turns: Sequence[Turn]) -> Any:
        split = self.ranks.layout.tensor if self.settings.sequence_parallel else 1
        shapes = [(len(batches[turn.batch].tokens) // split, 1, self.model.hidden_size) for turn in turns]
        stages = self.ranks.layout.pipeline

        def arrivals(receiving_chunks: int) -> list[tuple[int, int, int]]:
            # The schedule takes as many turns as there are stages through one chunk after another.
            rounds = (shapes[start : start + stages] for start in range(0, len(shapes), stages))
            return [shape for batch_round in rounds for shape in batch_round * receiving_chunks]

        forward = arrivals(sum(not chunk.pre_process for chunk in self.chunks))
        backward = arrivals(sum(not chunk.post_process for chunk in self.chunks))
        return workarounds.KnownShapesCommunicator(self._groups.pp, self.settings, forward, backward)

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return upload(tensor, self.ranks.device)

    def load(self, source: ModelSource) -> None:
        load_weights(source, self.base | self.factors, self.shards, self.layers, self.ranks.device)
