"""The names that benchmarks/agents.py imports."""

from megatron_grpo.agents.endpoint.chat_completions import ChatCompletions as RequestReader
from megatron_grpo.agents.endpoint.request import RequestError

__all__ = ["RequestError", "RequestReader"]
