"""A completion that is being written."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from megatron_grpo.engines.embedded.stop_texts import StopTexts
from megatron_grpo.records import Completion, FinishReason, Request


class Draft:
    """All of a request that outlasts a change of weights."""

    def __init__(self, request: Request, tokenizer: Callable[[], Any]) -> None:
        self.request = request
        self.stream = random.Random(request.seed)  # one uniform for each token
        self.ids: list[int] = []
        self.routing: list[np.ndarray] = []  # of each token that has been an input, as it was first computed
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self._tokenizer = tokenizer
        self._stop_texts: StopTexts | None = None

    def all_ids(self) -> list[int]:
        return self.request.prompt_ids + self.ids

    def add(self, token: int, logprob: float, version: int) -> Completion | None:
        """The completion, if this token is its last."""
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._versions.append(version)
        if not (reason := self._finish_reason(token)):
            return None
        return Completion(
            self.ids, self._logprobs, reason, self._versions, np.stack(self.routing) if self.routing else None
        )

    def _finish_reason(self, token: int) -> FinishReason | None:
        sampling = self.request.sampling
        if sampling.stop_texts and not self._stop_texts:  # here, as loading a tokenizer would hold up the event loop
            self._stop_texts = StopTexts(self._tokenizer(), sampling.stop_texts)
        if token in sampling.stop_ids or (self._stop_texts and self._stop_texts.completed_by(token)):
            return "stop"
        return "length" if len(self.ids) >= sampling.max_new_tokens else None
