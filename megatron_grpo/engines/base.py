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
from megatron_grpo.models import Architecture
from megatron_grpo.models.lora import Adapter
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
    adapter: Adapter | None = None  # that the trainer trains
    described_in: Path | None = None  # see `ModelSource`
    recovers: bool = False  # the caller heeds `is_down` and `needs_recovery`, so a lost server need not end the run


@dataclass(frozen=True)
class Probe:
    """What one copy of the weights has sampled, for the trainer to compare with its own."""

    sampler: str  # names it in an error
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


class Inlet(ABC):
    """The way to an engine's weights from ranks that have no engine. It can be pickled."""

    @abstractmethod
    def admits(self, device: torch.device) -> bool:
        """Whether this process can send from the device."""

    @abstractmethod
    def open(self, index: int, device: torch.device) -> Sender:
        """Each of a run's senders has an index of its own."""


class SampleError(Exception):
    """One request has no answer, because its server died or hung. The engine can still serve others."""


class Sampler(ABC):
    """Token ids in, token ids out. It knows no groups, rewards, ranks or weights. Its methods run on `loop`."""

    loop: BackgroundLoop  # episodes run on it too

    @abstractmethod
    async def sample(self, request: Request) -> Completion:
        """Any number may run at once. Cancelling one frees what it holds."""

    def rest(self) -> None:  # noqa: B027
        """No episode is under way: drop what is cached, so that nothing sampled later depends on what came before."""


class WeightReceiver(ABC):
    """Its methods are called from the main thread, by all leaders together, which wait for each other afterwards."""

    receives_weights: bool = True  # False on a leader whose servers another leader feeds
    inlet: Inlet | None = None  # on the first leader, if several ranks can send the weights between them

    @abstractmethod
    def paused(self) -> AbstractContextManager[None]:
        """Weights are loaded inside, once every leader has entered, and no leader leaves before they all are.

        Running requests wait, and then go on with the new weights, from a context that is computed again.
        """

    @abstractmethod
    def load_weights(self, buckets: Iterable[Bucket], version: int) -> None:
        """Consume the whole stream, on this thread. It is empty unless `receives_weights`."""

    def receiving(self, version: int) -> AbstractContextManager[None]:
        """In place of `load_weights`, where the first leader has an `inlet`: its senders send everything inside."""
        raise NotImplementedError

    def wanted_forms(self) -> Sequence[Form]:
        """On the first leader: the streams of the next sync, in order."""
        return ["merged"]

    def load_adapter(self, buckets: Iterable[Bucket], version: int) -> None:
        """As `load_weights`, for an engine that wants the form `adapter`."""
        raise NotImplementedError

    @property
    def is_down(self) -> bool:
        """It has lost its last server, and requests wait for `recover` and a sync."""
        return False

    @property
    def is_synced(self) -> bool:
        """On the first leader: False if the last sync must be made again, as a server was lost in it."""
        return True

    @property
    def needs_recovery(self) -> bool:
        """On the first leader, while paused."""
        return False

    def recover(self, is_stopping: Callable[[], bool]) -> None:
        """While paused: start lost servers again, unless the run is stopping. `inlet` may be another afterwards."""
        raise NotImplementedError


class Engine(Sampler, WeightReceiver):
    """Both, with the memory and the processes behind them. The methods here are called as a receiver's are."""

    def probe(self, requests: Sequence[Request]) -> list[Probe]:
        """On the first leader alone: completions of one prompt from each copy of the weights in another process."""
        return []

    def resume(self) -> None:
        """Colocated only: the trainer has offloaded, so take the memory that generation needs."""

    def release(self) -> None:
        """Give device memory back. New weights and then `resume` come before the next request."""

    @abstractmethod
    def close(self) -> None:
        """Cancel all that runs on `loop`, and stop whatever the engine started."""
