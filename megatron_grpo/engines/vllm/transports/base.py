"""What the first rank does for a sync, apart from sending."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from megatron_grpo.engines.base import SenderFactory


class Transport(ABC):
    name: str
    sender_factory: SenderFactory
    is_broken = False  # a server was lost in a sync, so the others have only a part of its weights

    @abstractmethod
    def receiving(self, version: int) -> AbstractContextManager[None]:
        """Let senders send inside. Leaving checks that each tensor came once, and waits for the servers to load."""

    async def leave(self) -> None:  # noqa: B027
        """Have servers that outlive the run free what they hold for it, if they still answer."""

    def close(self) -> None:  # noqa: B027
        """Free what the transport holds, at the end of the run."""
