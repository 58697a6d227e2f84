"""Rows that a trained model can be compared on in bfloat16.

Such a model gives its first token huge activations, on which attention then rests. In rows without its usual first
token, or of random ones, some other token is on the verge of that role. There rounding changes gradients by more than
their size, in transformers too.
"""

from datetime import datetime

from megatron_grpo.chat.template import ChatTemplate
from megatron_grpo.chat.tokenizer import has_tokenizer, load_tokenizer
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.models import ModelSource
from megatron_grpo.records import Group
from megatron_grpo.verify.subject import ATTEMPTS, awkward_groups, with_first_token

_TEXT = (
    "The village lies where a slow river meets the sea, and most of its people live by fishing. Early each morning "
    "the boats leave the harbor, and by noon they return with whatever the weather has allowed. A teacher who moved "
    "there last spring wanted to know why the catch varies so much, so she asked her class to keep a record. Every "
    "day two children walked down to the market, counted the crates, and wrote the number in a green notebook. They "
    "also noted the wind, the height of the tide and the temperature of the water. After three months the notebook "
    "was full, and the class drew a large chart on the wall. At first nobody could see any pattern in it. Then one "
    "boy noticed that good days often came about a week after heavy rain in the hills. His grandfather, who had "
    "worked on the boats for forty years, was not surprised. He explained that the river carries food into the bay, "
    "which draws small fish, and that larger ones soon follow them. The teacher warned that a single season proves "
    "little, because many other things change at the same time. She suggested making a prediction first and testing "
    "it afterwards. When the next storm had passed, the children marked a date on the calendar and waited. On that "
    "evening the fishermen brought in nearly twice as much as usual, and the story appeared in the local newspaper. "
    "A scientist from the university read it and offered to lend the school some better instruments. Since then the "
    "project has grown, and four other towns along the coast now send in their own measurements. The results are not "
    "always clear, but the students have learned how to ask a careful question, how to check an answer, and when to "
    "admit that they were wrong. Several of them hope to study biology, while others would rather build a boat."
)


def prose_groups(source: ModelSource, data: DataConfig, data_parallel: int, pictured: list[Group]) -> list[list[Group]]:
    """For each attempt, the awkward groups from another place in the text on, and the `pictured` ones."""
    if not has_tokenizer(source.description):  # replay needs none
        return []
    tokenizer, vocab_size = load_tokenizer(source.description), source.architecture.vocab_size
    text = tokenizer.encode(_TEXT, add_special_tokens=False)
    # Not simply BOS: Granite names one that no prompt of it starts with, and is at its worst after that.
    is_chat = tokenizer.chat_template and (data.chat_template or data.system_prompt is not None)
    chat = ChatTemplate(tokenizer, data, datetime.now()).plain_chat() if is_chat else ""
    first = tokenizer.encode(chat or _TEXT, add_special_tokens=not chat)[0]
    starts = (len(text) * attempt // ATTEMPTS for attempt in range(ATTEMPTS))
    return [
        with_first_token(awkward_groups(vocab_size, data_parallel, text[start:] + text[:start]) + pictured, first)
        for start in starts
    ]
