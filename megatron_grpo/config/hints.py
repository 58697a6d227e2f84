"""What to say of an unknown key. Another section's key is suggested only where it must mean the same."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping

from megatron_grpo.config.foreign import GUESSES, OPEN_R1, TRL, VERL
from megatron_grpo.config.sections.base import Section
from megatron_grpo.config.tree import YamlNode

# These describe the run as a whole, so a key in the wrong one of them is only misplaced. Each of the others is about
# one part, such as the evaluation or the teacher, and a name means something else there.
_RUN_WIDE = ("", "model", "data", "rollout", "algorithm", "train", "optimizer", "parallel")
_CLEAR_WORDS = ("lr", "betas", "steps", "recompute", "objective", "reduction")  # most single words are not


def verl_hints(key: str, node: YamlNode) -> Iterator[tuple[str, YamlNode, str]]:
    """Each key in a section that was pasted from verl's config, with its node and its hint."""
    inner = []
    if isinstance(node.value, dict) and any(name.startswith(f"{key}.") for name in VERL):
        inner = [hint for name, child in node.value.items() for hint in verl_hints(f"{key}.{name}", child)]
    yield from inner
    if key in VERL and not inner:
        yield key, node, VERL[key]


def hint(parent: str, name: str, known: Mapping[str, type[Section]], here: list[str]) -> str:
    """`known` has each key of the schema with the section that holds it, and `here` the names under `parent`."""
    prefix = f"{parent}." if parent else ""
    if prefix + name in known:
        return f"in a file, nest it: {name.replace('.', ': {')}: ...{'}' * name.count('.')}"
    if foreign := _foreign_hint(re.sub(r"\.\d+", ".N", parent), name):
        return foreign
    namesakes = [key for key in known if _leaf(key) == name]
    movable = _movable_keys(known) if parent in _RUN_WIDE else {}
    if name in movable:
        return f"did you mean {movable[name]}?"
    nearby = movable | {sibling: prefix + sibling for sibling in here}
    if not namesakes and (meant := _misspelt(name, nearby)):
        return f"did you mean {nearby[meant]}?"
    others = " and ".join(f"{key} ({_subject(known[key])})" if "." in key else key for key in namesakes)
    elsewhere = f". Elsewhere the name has its own meaning: {others}" if others else ""
    return f"the keys here are {', '.join(here)}{elsewhere}"


def _foreign_hint(parent: str, name: str) -> str | None:
    key = f"{parent}.{name}" if parent else name
    if found := GUESSES.get(key) or VERL.get(key) or VERL.get(f"actor_rollout_ref.{key}"):
        return found
    hints = [found] if (found := TRL.get(name) or OPEN_R1.get(name)) else _verl_hints_by_leaf(name)
    if parent not in _RUN_WIDE:  # only a hint that stays with this part can be meant
        hints = [each for each in hints if f" {parent}." in each or name.startswith(f"{parent}_")]
    elif len(hints) > 1 and parent:
        hints = [each for each in hints if f" {parent}." in each]
    return hints[0] if len(hints) == 1 else None


def _verl_hints_by_leaf(name: str) -> list[str]:
    if name == "n":
        return [VERL["actor_rollout_ref.rollout.n"]]
    return sorted({hint for key, hint in VERL.items() if _leaf(key) == name and "_" in name})


def _movable_keys(known: Mapping[str, type[Section]]) -> dict[str, str]:
    """The keys that mean the same in any run-wide section, by their last part."""
    keys = [key for key in known if key.rpartition(".")[0] in _RUN_WIDE]
    return {_leaf(key): key for key in keys if "_" in _leaf(key) or _leaf(key) in _CLEAR_WORDS}


def _misspelt(name: str, names: Iterable[str]) -> str | None:
    """Stricter than `closest`: keys that merely share a word, as rollout_is and rollout do, mean other things."""
    of_like_length = [other for other in names if abs(len(other) - len(name)) <= 2]
    close = difflib.get_close_matches(name.lower().replace("-", "_"), of_like_length, n=1, cutoff=0.75)
    return close[0] if close else None


def _subject(section: type[Section]) -> str:
    sentence = (section.__doc__ or "").split(". ")[0].rstrip(".")
    return sentence[:1].lower() + sentence[1:]


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]
