"""One episode, as the console shows it."""

from megatron_grpo.records import Episode
from megatron_grpo.telemetry.console import printable

# Characters and lines. The middle is left out: a text's end has the question, or the answer.
_PROMPT, _COMPLETION, _LABEL = (600, 10), (1200, 20), (120, 1)


def describe_sample(step: int, episode: Episode) -> str | None:
    """Describe an episode's last row, or return None for a replayed one that has no text."""
    row, (origin, answer, _), reward = episode.rows[-1], episode.data_row, episode.score.reward
    if row.text is None:
        return None
    facts = ["no reward" if reward is None else f"reward {reward:.3g}"]
    if answer is not None:
        facts.append(f"gold answer {_shorten(repr(answer), *_LABEL)}")
    if row.finish_reason == "length":
        facts.append("cut off")
    if len(episode.rows) > 1:
        facts.append(f"the last of {len(episode.rows)} rows")
    source = f", from {_shorten(origin, *_LABEL)}" if origin else ""
    # Each line has a margin, so that no text can pass for a message of ours.
    prompt = [f"  > {line}" for line in _shorten(row.prompt_text or "", *_PROMPT).splitlines()]
    completion = [f"  | {line}" for line in _shorten(row.text, *_COMPLETION).split("\n")]
    return "\n".join([f"a sample of step {step}{source}: {', '.join(facts)}", *prompt, *completion])


def _shorten(text: str, most_characters: int, most_lines: int) -> str:
    text = printable(text if most_lines > 1 else text.replace("\n", " "))
    if len(text) > most_characters:
        text = f"{text[: most_characters // 2]} [...] {text[-most_characters // 2 :]}"
    if len(lines := text.split("\n")) > most_lines:
        text = "\n".join([*lines[: most_lines // 2], "[...]", *lines[-most_lines // 2 :]])
    return text
