"""What the rollout loop asks of an engine. One lives on each DP leader."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_grpo.engines.loop import BackgroundLoop
from megatron_grpo.errors import RunError
from megatron_grpo.models import Architecture, ModelSource
from megatron_grpo.models.lora import Adapter
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.records import Completion, Request
from megatron_grpo.sync.buckets import Bucket, Form, Shapes


@dataclass(frozen=True)
class EngineContext:
    """The model that an engine serves, and this leader's place among the others."""

    model_folder: Path
    shapes: Shapes  # every tensor of a complete weight stream; a tied lm_head is not among them
    dtype: torch.dtype
    device: torch.device
    max_tokens: int  # the longest prompt plus completion that will be asked for
    leader_index: int = 0
    leader_count: int = 1
    # Every leader calls this together, and gets all their values in leader order.
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    routed: Architecture | None = None  # if set, completions carry the experts that were chosen in this model
    adapter: Adapter | None = None  # the one that is trained
    described_in: Path | None = None  # see `ModelSource`
    recovers: bool = False  # the caller heeds `is_down` and `needs_recovery`, so a lost server need not end the run
    tower: Tower | None = None  # the trainer's, for images
    quantized: ModelSource | None = None  # the model, if its base is held quantized

    @property
    def serves_images(self) -> bool:
        """Whether `shapes` has a tower for a server."""
        return bool(self.tower and self.tower.source.architecture.has_served_tower)


@dataclass(frozen=True)
class Probe:
    """What one copy of the weights has sampled, for the trainer to compare with its own."""

    sampler: str  # names the copy in error messages
    prompt_ids: list[int]
    completions: list[Completion]
    max_gap: float  # the mean difference in log-probs that its arithmetic can explain


class SyncInterruptedError(RunError):
    """A sender had to stop. The engine knows of it, and decides whether the run goes on."""


class Sender(ABC):
    """Sends a share of the weights from one rank."""

    @abstractmethod
    def send(self, buckets: Iterable[Bucket], version: int) -> None:
        """Consume the stream, on this thread, while the engine is `receiving`."""

    def send_or_drain(self, buckets: Iterable[Bucket], version: int) -> None:
        """The ranks that feed the stream wait until all of it is taken."""
        rest = iter(buckets)
        try:
            self.send(rest, version)
        except SyncInterruptedError:
            deque(rest, maxlen=0)

    def close(self) -> None:  # noqa: B027
        """Free what it holds in this process."""


class SenderFactory(ABC):
    """Lets ranks that have no engine send it weights. It can be pickled."""

    @abstractmethod
    def can_send_from(self, device: torch.device) -> bool:
        """Whether this process can send from the device."""

    @abstractmethod
    def open(self, index: int, device: torch.device) -> Sender:
        """Return a sender on this device. Each of a run's senders has an index of its own."""


class SampleError(Exception):
    """One request has no answer, because its server died or hung. The engine can still serve others."""


class Sampler(ABC):
    """Token ids in, token ids out. It knows no groups, rewards, ranks or weights. Its methods run on `loop`."""

    loop: BackgroundLoop  # episodes run on it too

    @abstractmethod
    async def sample(self, request: Request) -> Completion:
        """Return a completion. Any number of calls may run at once, and cancelling one frees what it holds."""

    def forget_prefixes(self) -> None:  # noqa: B027
        """Drop what is cached while no episode is under way, so that later samples do not depend on earlier ones."""


class WeightSink(ABC):
    """Takes new weights. All leaders call its methods together, on the main thread, and then wait for each other."""

    receives_weights: bool = True  # False on a leader whose servers another leader feeds
    sender_factory: SenderFactory | None = None  # on the first leader, if several ranks can share the sending

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Hold all requests while weights load. Loading starts once every leader has entered, and none leaves early.

        Running requests wait, and then go on with the new weights, from a context that is computed again.
        """

    @abstractmethod
    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Consume the whole stream, on this thread. It is empty unless `receives_weights`."""

    def receiving(self, version: int) -> AbstractContextManager[None]:
        """Take the weights that senders send inside. It replaces `load_weights` if there is a `sender_factory`."""
        raise NotImplementedError

    def wanted_forms(self) -> Sequence[Form]:
        """On the first leader, return the forms that the next sync must send, in order."""
        return ["merged"]

    def load_adapter(self, buckets: Iterable[Bucket], version: int) -> None:
        """Consume the adapter's stream, if `wanted_forms` asks for it."""
        raise NotImplementedError

    @property
    def is_down(self) -> bool:
        """Whether it has lost its last server, so that requests wait for `recover` and a sync."""
        return False

    @property
    def is_synced(self) -> bool:
        """On the first leader: False if the last sync must be made again, as a server was lost in it."""
        return True

    @property
    def needs_recovery(self) -> bool:
        """Whether `recover` must run before the next sync. Only the first leader knows, while paused."""
        return False

    def recover(self, is_stopping: Callable[[], bool]) -> None:
        """While paused, restart lost servers unless the run is stopping. This may replace `sender_factory`."""
        raise NotImplementedError


class Engine(Sampler, WeightSink):
    """A sampler that takes new weights, with the memory and processes behind it. Call it as a `WeightSink`."""

    def probe(self, requests: Sequence[Request]) -> list[Probe]:
        """On the first leader alone, sample one prompt from each copy of the weights that another process holds."""
        return []

    def resume(self) -> None:
        """Take the memory that generation needs, once a colocated trainer has offloaded."""

    def release(self) -> None:
        """Give device memory back. New weights and then `resume` come before the next request."""

    @abstractmethod
    def close(self) -> None:
        """Cancel all that runs on `loop`, and stop whatever the engine started."""
