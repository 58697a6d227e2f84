"""Move the trainer's weights into the leaders' engines."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.engines.base import Sender, WeightSink
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.sync.buckets import Bucket, Form, send_shards

logger = logging.getLogger(__name__)

# (destination ranks, bucket bytes, whether each gets only its own pipeline stage, what it holds)
WeightStream = Callable[[Sequence[int], int, bool, Form], Iterator[Bucket]]

# Each bucket costs a server a round trip. Within a process, small ones reuse the memory that training has freed.
_CPU_BUCKET_BYTES = {"vllm": 1 << 27, "torch": 1 << 24}
_BUCKETS_IN_A_GPU = 64  # 1.25 GiB of 80. A sync holds up to four on the trainer's side, and two on a worker's


class WeightSync:
    """On every rank, and collective. Each pipeline stage sends its own weights, if they all can reach the engine."""

    def __init__(self, ranks: Ranks, engine: WeightSink | None, config: RolloutConfig) -> None:
        self._ranks, self._engine = ranks, engine
        self._bucket_bytes = ranks.from_first(_bucket_bytes(config, ranks.device))
        self._sender: Sender | None = None
        self._connect()

    def run(
        self,
        weights: WeightStream,
        version: int,
        making_room: Callable[[], AbstractContextManager[None]] = nullcontext,
        is_stopping: Callable[[], bool] = lambda: False,
    ) -> bool:
        """Lost servers start again first, inside `making_room`. False if none is up, as the run is stopping."""
        ranks, engine = self._ranks, self._engine
        with engine.paused() if engine else nullcontext():
            while True:
                ranks.barrier()  # no leader sends a request from here on
                if ranks.from_first(engine and engine.needs_recovery):
                    with making_room():
                        ranks.barrier()
                        if engine:
                            engine.recover(is_stopping)
                        ranks.barrier()
                    if ranks.from_first(engine and engine.is_down):
                        if ranks.from_first(is_stopping()):
                            return False
                        continue
                    self._connect()
                for form in ranks.from_first(engine.wanted_forms() if engine else None):
                    if form == "adapter":
                        self._send_adapter(weights(self._receivers, self._bucket_bytes, False, form), version)
                    else:
                        self._send(weights(self._destinations, self._bucket_bytes, self._by_stage, form), version)
                    ranks.barrier()
                if ranks.from_first(engine and engine.is_synced):
                    return True

    def close(self) -> None:
        if self._sender:
            self._sender.close()
            self._sender = None

    def _connect(self) -> None:
        self.close()
        ranks, engine, layout = self._ranks, self._engine, self._ranks.layout
        stage_firsts = range(0, layout.world_size, layout.world_size // layout.pipeline)
        factory = ranks.from_first(engine.sender_factory if engine else None) if layout.pipeline > 1 else None
        self._by_stage = bool(
            factory and all(ranks.gather(ranks.rank not in stage_firsts or factory.can_send_from(ranks.device)))
        )
        if factory and ranks.is_first:
            logger.info("weights are sent by %s", "each pipeline stage" if self._by_stage else "the first rank alone")
        wanted = ranks.gather(engine is not None and engine.receives_weights)
        self._receivers = self._destinations = [rank for rank, wants in enumerate(wanted) if wants]
        if factory and self._by_stage:
            self._destinations = list(stage_firsts)
            if ranks.rank in stage_firsts:
                self._sender = factory.open(ranks.place.pipeline, ranks.device)

    def _send_adapter(self, buckets: Iterator[Bucket], version: int) -> None:
        if self._ranks.rank not in self._receivers:
            send_shards(buckets)
        if self._engine:
            self._engine.load_adapter(buckets, version)

    def _send(self, buckets: Iterator[Bucket], version: int) -> None:
        if self._by_stage:
            with self._engine.receiving(version) if self._engine else nullcontext():
                self._ranks.barrier()  # the engine is ready
                if self._sender:
                    self._sender.send_or_drain(buckets, version)
                else:
                    send_shards(buckets)
                self._ranks.barrier()  # all is sent
        else:
            if self._ranks.rank not in self._destinations:
                send_shards(buckets)
            if self._engine:
                self._engine.load_weights(buckets, version)


def _bucket_bytes(config: RolloutConfig, device: torch.device) -> int:
    if config.bucket_mib:
        return int(config.bucket_mib * 2**20)
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // _BUCKETS_IN_A_GPU
    return _CPU_BUCKET_BYTES[config.engine]
