"""How many rows and tokens the engine may hold."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.kernels.layers.linear import PADDED_ROW_COUNTS
from megatron_grpo.models import Architecture
from megatron_grpo.models.planning.activations import PREFILL_TOKENS, prefill_bytes
from megatron_grpo.parallel.free_memory import free_bytes, host_share, usable_bytes

_MOST_ROWS = 1024  # by default. So many rows share each read of the weights that more gain little
_USUAL_TOKENS = 256  # a row that cannot have so many slots had better wait
_BYTES_OF_A_LOGIT = {"cuda": 4, "cpu": 12}  # a CPU also holds their softmax
_LEAST_SHARE = 0.05  # of a GPU. The memory plan allows for the longest row, and leaves three times this unused


class CacheLimits(NamedTuple):
    rows: int
    slots: int


@dataclass
class MemoryBudget:
    model: Architecture
    config: RolloutConfig
    device: torch.device
    max_tokens: int  # of a row
    reserved: int = 0  # bytes that training needs while the engine samples

    def measure(self, slot_bytes: int) -> CacheLimits:
        """Return the limits that the free memory allows. Call it while the engine holds nothing."""
        if self.config.cache_gib:
            room = int(self.config.cache_gib * 2**30)
        elif self.device.type == "cuda":
            least = int(_LEAST_SHARE * torch.cuda.get_device_properties(self.device).total_memory)
            tower = 2 * self.model.vision.size.parameters if self.model.vision else 0  # it may be yet to load
            # Several contexts share a pass, so it may be full whatever their length.
            prefill = prefill_bytes(self.model, PREFILL_TOKENS["cuda"], element=2, on_gpu=True)
            free = max(free_bytes(self.device) - prefill, 0)
            room = min(free, max(usable_bytes(self.device) - self.reserved - tower, least))
        else:
            room = host_share()
        # A lane's table, and the parts of its attention that are done ahead, come to under 32 bytes a position.
        row_bytes = self.model.row_state_bytes + 32 * self.max_tokens
        row_bytes += _BYTES_OF_A_LOGIT[self.device.type] * self.model.vocab_size
        fitting = room // (row_bytes + min(self.max_tokens, _USUAL_TOKENS) * slot_bytes)
        rows = max(min(self.config.max_sequences or _MOST_ROWS, PADDED_ROW_COUNTS[-1], fitting), 1)
        return CacheLimits(rows, max(room - rows * row_bytes, 0) // slot_bytes)
