"""One attempt at a prompt. A single call of the model is the simplest kind; `agents` has the others."""

import numpy as np
from numpy.typing import NDArray

from megatron_grpo.chat.codec import Codec
from megatron_grpo.records import Attempt, Prompt, Request, Row, Sample


async def single_turn(
    codec: Codec, prompt: Prompt, ids: NDArray[np.int32], request: Request, sample: Sample
) -> Attempt:
    """`ids` are the request's, as the one array that all the group's rows share."""
    completion = await sample(request)
    text = codec.decode(completion.ids)
    row = Row.from_completion(ids, completion, np.ones(len(completion.ids), np.bool_), prompt.rendered, text)
    return Attempt((row,), text)


def unanswered(prompt: Prompt, ids: NDArray[np.int32]) -> tuple[Row, ...]:
    """The record of an episode that failed before anything was sampled."""
    return (Row(ids, np.zeros(0, np.int32), np.zeros(0, np.bool_), prompt_text=prompt.rendered),)
