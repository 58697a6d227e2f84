"""Keep keys and passwords out of a config, which is saved, shown and uploaded. It names their variables instead."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.usercode.failures import GIVEN_SECRETS

Key = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")
# These two match the end of a name in snake case. A key or a token may also be a column, or a tokenizer's.
_SECRET_NAME = re.compile(
    r"(^|_)((api|access|secret|private|auth|license|subscription)_?(key|token)|(bearer|hf|hub|refresh|session)_?token"
    r"|secret|passphrase|authorization|auth|bearer|credential|cookie)s?$|(password|passwd)s?$"
)
_DOUBTFUL_NAME = re.compile(r"(^|_)(key|token|pass|pwd|pw|pat|sig|signature)s?$")
_HARMLESS_NAME = re.compile(
    r"(^|_)(eos|bos|pad|stop|end|start|special|answer|prompt|column|gold|cache|public|per|to|must)_(key|token|pass)s?$"
)
_WORD = r"([a-z]{1,20}\d{0,4}[a-z]?|\d{1,6}[a-z]?)"
_WORDS = re.compile(rf"(?!.*secret){_WORD}([_./]{_WORD})*", re.I)
_PLACEHOLDER = re.compile(
    r"\W*(.?|empty|none|dummy|unused|not.needed|basic|bearer|token|[/.~].*\.\w{2,4}|~/.*|[\w/-]+\.(json|pem))\W*", re.I
)
_PROSE_NAME = re.compile(r"(^|_)(prompt|instruction|rubric)s?$")
_SECRET_TEXT = re.compile(
    r"\b(sk-[\w-]{16}|hf_[A-Za-z0-9]{30}|gh[pousr]_[A-Za-z0-9]{30}|github_pat_\w{20}|xox[abp]-[\w-]{10}|AKIA[A-Z0-9]{16}"
    r"|AIza[\w-]{35}|eyJ[\w-]{10,500}\.eyJ|Bearer (?=\S{0,99}[\d_-])[\w.~+/-]{8})"
    r"|PRIVATE KEY-----|://[^\s/:@]{0,200}:[^\s/@]{1,200}@(?!sha256:)"  # the last is a URL's password
)
# In a URL's query, a command line, a connection string, a header or JSON.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{1,60})(?:=|": ?|(?<=-[Kk]ey): )["']?([^\s"'&;,$`][^\s"'&;,]{0,200})""")
_SHORTEST = 8  # of a secret that only its look gives away


def with_secrets(value: Any, name: str = "") -> Any:
    """A copy of some kwargs, with each `${VARIABLE}` that stands for a secret read from the environment."""
    if isinstance(value, Mapping):
        return {key: with_secrets(item, _inner_name(name, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [with_secrets(item, name) for item in value]
    return _substitute(value, name, partial(_read_variable, name)) if isinstance(value, str) else value


def without_secrets(settings: Any, found: list[Key] | None = None, key: Key = (), name: str = "") -> Any:
    """A copy of a whole config's values, with stars for each secret. `found` gains their keys."""
    is_free = any(str(part).endswith("kwargs") for part in key)  # elsewhere a name is ours, or a data set's
    if isinstance(settings, Mapping):
        return {
            part: without_secrets(item, found, (*key, part), _inner_name(name, str(part)) if is_free else "")
            for part, item in settings.items()
        }
    if isinstance(settings, list | tuple):
        names = [name, *(_inner_name(name, _as_flag(item) or name) for item in settings)]
        return [without_secrets(item, found, (*key, index), names[index]) for index, item in enumerate(settings)]
    if (is_free or key[:1] in (("vllm",), ("teacher",), ("slurm",))) and _is_secret(settings, name):
        if found is not None:
            found.append(key)
        return "***"
    return settings


def advice(key: Key) -> str:
    cause = "looks like a secret, and the config is saved and shown; "
    if key[0] == "rewards" or "agent" in key:
        return (
            cause
            + "put it in an environment variable, and write '${ITS_NAME}' as the value. If it is none, rename its key"
        )
    if "urls" in key:
        return cause + "give the servers' key as VLLM_API_KEY in the environment"
    return cause + ("take it out" if key[0] == "data" else "export it in the shell that starts or submits the run")


def _is_secret(value: Any, name: str) -> bool:
    if type(value) is int:  # YAML reads a password of digits as a number
        return value >= 10**5 and bool(_SECRET_NAME.search(_snake(name))) and "tokens" not in name.lower()
    if not isinstance(value, str):
        return False
    text = _substitute(value, name, lambda variable: "")
    named = [(name, text)] if text == value else []
    assigned = _ASSIGNMENT.findall(text)
    if _PROSE_NAME.search(_snake(name)):  # its `secret=42` is an example, so the value must look like a key too
        assigned = [("key", example) for inner, example in assigned if _may_name_secret(inner)]
    exported = (known for variable, known in os.environ.items() if len(known) >= 12 and _is_named(variable, known))
    return (
        bool(_SECRET_TEXT.search(text))
        or any(_is_named(*pair) for pair in (*named, *assigned))
        or any(known in text for known in exported)
    )


def _is_named(name: str, text: str) -> bool:
    """Whether the text is a secret, going by its name."""
    if not _may_name_secret(name) or (len(text) < 200 and _PLACEHOLDER.fullmatch(text)):
        return False
    # The key of a column or a task may have hyphens between its words.
    is_label = _snake(name).endswith(("key", "keys", "tokens")) and not re.search(r"(?i)^sk-|key|token", text)
    is_words = _WORDS.fullmatch(text.replace("-", "_") if is_label else text)
    # Not a path, as $PWD is.
    is_opaque = re.fullmatch(rf"(?![/~.])[\w.+/=~:!@-]{{{_SHORTEST},}}", text) and not is_words
    return bool(_SECRET_NAME.search(_snake(name)) or is_opaque)


def _may_name_secret(name: str) -> bool:
    name = _snake(name)
    return bool(_SECRET_NAME.search(name) or (_DOUBTFUL_NAME.search(name) and not _HARMLESS_NAME.search(name)))


def _substitute(text: str, name: str, read: Callable[[str], str]) -> str:
    """Other `${...}` in a text stay, as they may be meant for a shell or a template."""
    is_meant = _VARIABLE.fullmatch(text) or _may_name_secret(name)
    return _VARIABLE.sub(lambda match: read(match[1]) if is_meant or _may_name_secret(match[1]) else match[0], text)


def _read_variable(name: str, variable: str) -> str:
    if variable not in os.environ:
        raise InputError(f"its kwargs name ${{{variable}}}, but that environment variable is not set")
    if len(value := os.environ[variable]) >= _SHORTEST and (_may_name_secret(name) or _may_name_secret(variable)):
        GIVEN_SECRETS[variable] = value
    return value


def _inner_name(outer: str, inner: str) -> str:
    """All that lies under a secret's name is secret, as in `credentials: {pin: ...}`, except whose it is."""
    is_inherited = _SECRET_NAME.search(_snake(outer)) and not re.search(r"(user|name|type|id|url|env)$", inner.lower())
    return outer if is_inherited else inner


def _as_flag(item: Any) -> str:
    """The name that an item of a list gives to the next, as `--hf-token` does."""
    return item if isinstance(item, str) and re.fullmatch(r"--[\w-]+|Authorization|X-[\w-]+", item) else ""


def _snake(name: str) -> str:
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", "_", name).lower().rstrip("_0123456789")
