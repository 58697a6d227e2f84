"""Assemble sharded parameters into buckets of whole tensors, on the ranks that want them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist

from megatron_grpo.models.packing import PackedShard
from megatron_grpo.models.sharding import Piece, Shard
from megatron_grpo.parallel import heartbeat
from megatron_grpo.parallel.layout import Layout
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.sync.buckets import Bucket, Shapes, plan_buckets

_Route = dict[str, list[tuple[int, str, Piece]]]  # for each tensor: (source rank, its parameter, piece)


@dataclass
class WeightGatherer:
    """Gathers weights at any layout, given the names of each rank's parameters. Building one is collective."""

    ranks: Ranks
    shapes: Shapes
    shard_of: Callable[[str, Layout, int], Shard]  # of a parameter, on a rank
    parameter_names: Sequence[str]

    def __post_init__(self) -> None:
        self._names_by_rank = self.ranks.gather(list(self.parameter_names))
        self._routes: dict[int, _Route] = {}

    def stream(
        self,
        parameters: Mapping[str, torch.Tensor | PackedShard],
        dtype: torch.dtype,
        destinations: Sequence[int],
        bucket_bytes: int,
        by_stage: bool = False,
    ) -> Iterator[Bucket]:
        """Yield buckets on `destinations`, one at a time. Every other rank must exhaust it too, and gets none.

        With `by_stage`, a destination gets only the tensors of its own pipeline stage, and no stage waits for another.
        """
        rank, layout, wanted = self.ranks.rank, self.ranks.layout, self.shapes
        served = [destination for destination in destinations if rank in layout.ranks_holding_model(destination)]
        if by_stage:
            stage = self.ranks.place.pipeline
            served = [destination for destination in served if layout.place(destination).pipeline == stage]
            wanted = {name: shape for name, shape in wanted.items() if self._stages[name] == stage}
        # All ranks walk buckets, destinations and sources in one order, so blocking sends cannot deadlock.
        for shapes in plan_buckets(wanted, dtype, bucket_bytes):
            heartbeat.beat()
            bucket = Bucket.empty(shapes, dtype, self.ranks.device) if rank in served else None
            for destination in served:
                by_source = self._sources(destination, shapes)
                if bucket is not None and destination == rank:
                    self._receive(bucket, by_source, parameters)
                elif rank in by_source:
                    self._send(by_source[rank], parameters, dtype, destination)
            if bucket is not None:
                yield bucket

    @cached_property
    def _stages(self) -> dict[str, int]:
        """The pipeline stage of each tensor. A tied embedding counts for the first, which is nearest to rank 0."""
        return {name: self.ranks.layout.place(held[0][0]).pipeline for name, held in self._route(0).items()}

    def _send(
        self,
        held: list[tuple[str, Piece]],
        parameters: Mapping[str, torch.Tensor | PackedShard],
        dtype: torch.dtype,
        destination: int,
    ) -> None:
        sizes = [math.prod(piece.shape) for _, piece in held]
        flat = torch.empty(sum(sizes), dtype=dtype, device=self.ranks.device)
        for part, (name, piece) in zip(flat.split(sizes), held, strict=True):
            _copy_piece(parameters[name], piece, part.view(piece.shape))
        dist.send(flat, destination)
        if flat.is_cuda:  # NCCL's send only queues, so the host would stage every bucket at once
            torch.cuda.current_stream().synchronize()

    def _receive(
        self,
        bucket: Bucket,
        by_source: Mapping[int, list[tuple[str, Piece]]],
        parameters: Mapping[str, torch.Tensor | PackedShard],
    ) -> None:
        tensors = bucket.tensors()
        filled = 0
        for source, held in sorted(by_source.items()):
            targets = [tensors[piece.name][piece.in_tensor] for _, piece in held]
            sizes = [target.numel() for target in targets]
            if source == self.ranks.rank:
                for target, (name, piece) in zip(targets, held, strict=True):
                    _copy_piece(parameters[name], piece, target)
            else:
                dist.recv(flat := bucket.data.new_empty(sum(sizes)), source)
                for target, part in zip(targets, flat.split(sizes), strict=True):
                    target.copy_(part.view(target.shape))
            filled += sum(sizes)
        if filled != bucket.data.numel():
            raise AssertionError(f"the ranks' shards do not cover {', '.join(bucket.shapes)} exactly once")

    def _sources(self, destination: int, names: Mapping[str, object]) -> dict[int, list[tuple[str, Piece]]]:
        if destination not in self._routes:
            self._routes[destination] = self._route(destination)
        by_source = defaultdict(list)
        for name in names:
            for source, parameter, piece in self._routes[destination][name]:
                by_source[source].append((parameter, piece))
        return by_source

    def _route(self, destination: int) -> _Route:
        layout = self.ranks.layout
        route: _Route = defaultdict(list)
        seen: set[Piece] = set()
        for source in layout.ranks_holding_model(destination):
            for parameter in self._names_by_rank[source]:
                for piece in self.shard_of(parameter, layout, source).pieces:
                    if piece not in seen:
                        seen.add(piece)
                        route[piece.name].append((source, parameter, piece))
        return route


def _copy_piece(parameter: torch.Tensor | PackedShard, piece: Piece, target: torch.Tensor) -> None:
    if isinstance(parameter, PackedShard):
        parameter.unpack_into(target, piece)
    else:
        target.copy_(parameter.detach()[piece.in_parameter])
