"""What differs from an earlier launch, and whether the rollouts that it saved ahead still stand."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_grpo.config import Config
from megatron_grpo.migrations import CHANGED_DEFAULTS
from megatron_grpo.usercode.code_files import source_file, with_imported_files
from megatron_grpo.usercode.passed_objects import code_digest, is_object

# Any other key of these sections shapes a rollout. The prompts themselves are compared by content.
_IRRELEVANT = {
    "data": {"train", "eval", "mixture", "eval_split", "split_seed", "max_prompt_tokens", "drop_overlong"}
    | {"cut_stage_short", "unseen_columns", "image_key"},
    "rollout": {"max_sequences", "cache_gib", "bucket_mib", "max_refills", "replay_path"},
    "model": {"path", "dtype", "layers"},  # the dtype is compared once `auto` is resolved
}


def changed_settings(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in (key for key in now if key in before and before[key] != now[key]):
        if isinstance(before[key], dict) and isinstance(now[key], dict) and not prefix:
            yield from changed_settings(before[key], now[key], f"{key}.")
        elif (prefix + key, before[key], now[key]) not in CHANGED_DEFAULTS:
            yield f"{prefix}{key}: {json.dumps(before[key])} -> {json.dumps(now[key])}"


def code_sources(config: Config) -> dict[str, str]:
    """A digest of the file that defines each reward, tool or agent, with the user's files that it imports."""
    functions = {f"rewards[{index}]": reward.function for index, reward in enumerate(config.rewards)}
    digests = {key: _code_digest(function) for key, function in (functions | config.agent_paths).items()}
    return {f"the code of {key}": digest for key, digest in digests.items() if digest}


def _code_digest(function: str) -> str | None:
    if is_object(function):
        return code_digest(function)
    path = source_file(function)
    if not (path and path.is_file()):
        return None
    return hashlib.sha256(b"".join(map(Path.read_bytes, with_imported_files(path)))).hexdigest()[:12]


def rollout_settings(settings: Mapping[str, Any], has_failures: bool) -> dict[str, Any]:
    """The part of `settings` on which saved groups depend."""
    shaping: dict[str, Any] = {
        section: {key: value for key, value in settings[section].items() if key not in irrelevant}
        for section, irrelevant in _IRRELEVANT.items()
    }
    shaping["the sampler's routing"] = settings["algorithm"]["router_replay"] == "sampler"
    shaping["teacher.urls"] = settings["teacher"]["urls"]
    shaping["seed"] = settings["seed"]
    # A reward's file may move with the run.
    shaping["rewards"] = [reward | {"function": Path(reward["function"]).name} for reward in settings["rewards"]]
    shaping["agent"] = _agent_settings(settings["agent"])
    for name, source in settings["data"]["mixture"].items():
        shaping[f"data.mixture.{name}.agent"] = source.get("agent") and _agent_settings(source["agent"])
    if settings["rollout"]["engine"] == "vllm":
        shaping["vllm.extra_args"] = settings["vllm"]["extra_args"]
    if has_failures:
        shaping["scoring"] = settings["scoring"]  # a longer timeout may mend them
    return shaping


def _agent_settings(agent: Mapping[str, Any]) -> dict[str, Any]:
    """Its files count without their folders."""
    files = {key: agent[key] and Path(agent[key]).name for key in ("environment", "function")}
    shaping = {key: value for key, value in agent.items() if key not in ("concurrency", "preload")}
    return shaping | files | {"tools": [Path(tool).name for tool in agent["tools"]]}
