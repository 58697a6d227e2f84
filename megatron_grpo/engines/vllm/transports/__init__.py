"""The trainer's side of a weight sync."""

from megatron_grpo.engines.vllm.transports.base import Transport
from megatron_grpo.engines.vllm.transports.folder import FolderTransport
from megatron_grpo.engines.vllm.transports.stream import StreamTransport

__all__ = ["FolderTransport", "StreamTransport", "Transport"]
