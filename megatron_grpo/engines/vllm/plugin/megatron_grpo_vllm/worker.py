"""The calls that a trainer makes on each worker, through vLLM's /collective_rpc.

vLLM's own weight-transfer routes would serve too, but they take a request for each bucket from a single sender, and a
trainer killed in mid-update leaves them refusing the next one.
"""

import json
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.weight_utils import safetensors_weights_iterator
from vllm.utils import nccl

from . import PROTOCOL, channels
from .board import Board
from .loading import WeightReload
from .receiver import Receiver

_CALLS = ("describe", "update", "load_folder", "reset")
# Inside this, a batch-invariant server lifts the NCCL settings that it has pinned for its own groups.
_unpinned_nccl = getattr(nccl, "unpinned_nccl_env", nullcontext)


class WeightReceiver:
    """The class for `--worker-extension-cls`. vLLM mixes it into its worker class, and calls no constructor."""

    def megatron_grpo(self: Any, call: str, arguments: str) -> dict[str, Any]:
        # An exception would leave the other workers' replies in vLLM's queues, to be taken for later ones.
        try:
            if call not in _CALLS:
                raise ValueError(f"unknown call {call!r}")
            if not hasattr(self, "_megatron_grpo"):
                self._megatron_grpo = _Calls(self)
            with set_current_vllm_config(self.vllm_config), torch.no_grad():
                return getattr(self._megatron_grpo, call)(**json.loads(arguments)) or {}
        except Exception as error:
            traceback.print_exc()
            return {"error": f"{type(error).__name__}: {error}"}


class _Calls:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._device: torch.device = worker.device
        self._run: str | None = None
        self._receiver: Receiver | None = None

    def describe(self) -> dict[str, Any]:
        with _unpinned_nccl():
            nccl_settings = channels.nccl_settings()
        return {
            "protocol": PROTOCOL,
            "rank": self._worker.rank,
            "device_type": self._device.type,
            "device": channels.device_identity(self._device),
            "torch": str(torch.__version__),
            "nccl": nccl_settings,
            "model": json.loads(self._worker.model_config.hf_config.to_json_string()),
        }

    def update(
        self, run: str, host: str, port: int, timeout: float, server: str, first_worker: int, start: int
    ) -> None:
        """Receive one sync, from message `start` on. Workers count from `first_worker`, over all the run's servers."""
        if self._receiver is None or run != self._run:
            self.reset()
            board, number = Board.connect(host, port, timeout), first_worker + self._worker.rank
            self._receiver = Receiver(board, channels.local_address(host), number, self._device, _unpinned_nccl)
            self._run = run
        update = None
        try:
            update = WeightReload(self._worker.get_model(), self._worker.model_config, self._device)
            self._receiver.receive(start, update.load)
        except Exception as error:
            self._receiver.board.report_failure(f"{server} failed in the weight sync: {type(error).__name__}: {error}")
            traceback.clear_frames(error.__traceback__)  # they hold the groups, which must close to free their peers
            self.reset()  # first, or the device may wait for a broadcast that never ends
            if update:
                update.abandon()
            raise
        self._finish(update)

    def load_folder(self, folder: str) -> None:
        """Load safetensors files. This is faster than vLLM's own reload, which builds every layer anew."""
        if not (files := sorted(map(str, Path(folder).glob("*.safetensors")))):
            raise FileNotFoundError(f"there are no weights in {folder}, which the server must see at that path")
        update = WeightReload(self._worker.get_model(), self._worker.model_config, self._device)
        try:
            for file in files:
                update.load(dict(safetensors_weights_iterator([file], use_tqdm_on_load=False)))
        except Exception:
            update.abandon()
            raise
        self._finish(update)

    def reset(self) -> None:
        """Drop whatever the last trainer left."""
        receiver, self._receiver = self._receiver, None
        if receiver:
            receiver.close()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _finish(self, update: WeightReload) -> None:
        missing = update.finish()
        if self._worker.vllm_config.lora_config:  # as after vLLM's own reload, which may rebuild the wrappers' state
            getattr(self._worker.model_runner, "reset_lora_state", lambda: None)()
        # A speculative draft may hold copies of the head.
        getattr(self._worker.model_runner, "on_target_weights_replaced", lambda: None)()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # sleeping would not free the buffers
        if missing:
            raise ValueError(f"the update left {len(missing)} of the server's parameters unset, first {missing[0]}")
