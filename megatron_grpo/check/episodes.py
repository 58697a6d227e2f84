"""`check --episode-tokens`: plan for episodes of a given length, from the models' config.json alone."""

import math

from pydantic import ValidationError

from megatron_grpo.check.memory_plan import Hardware, MemoryPlan
from megatron_grpo.check.overrides import Changes, with_changes
from megatron_grpo.check.suggestions import Search
from megatron_grpo.config import Config
from megatron_grpo.errors import InputError
from megatron_grpo.models import Architecture
from megatron_grpo.session.models import check_contexts, check_settings, open_frozen, open_policy

_USUAL_PROMPT = 1024


def plan_episodes(written: Config, tokens: int, target: Hardware) -> tuple[Search, list[str]]:
    """Return the search around the config's plan, once that allows such episodes, and what to tell of it."""
    prompt = written.data.max_prompt_tokens or min(_USUAL_PROMPT, tokens // 2)
    if prompt >= tokens:
        raise InputError(f"--episode-tokens {tokens} leaves no reply after data.max_prompt_tokens ({prompt})")
    given = _lengths(written, prompt, tokens)
    origin = "data.max_prompt_tokens" if written.data.max_prompt_tokens else "assumed; set data.max_prompt_tokens"
    notes = [f"Of up to {tokens:,} tokens, of which the prompt has up to {prompt:,} ({origin})."]
    source = open_policy(written, None, weights=False, audit=False)
    if stretch := _stretch(source.architecture, written, tokens):
        given |= stretch
        notes.append(
            f"The model's context is {source.architecture.max_positions:,} tokens, so the settings below stretch it "
            "with YaRN. That changes the model's outputs, on short episodes too."
        )
    try:
        config = with_changes(written, given)
        source = open_policy(config, None, weights=False, audit=False) if stretch else source
    except ValueError as error:
        raise InputError(f"--episode-tokens {tokens} does not suit this run: {_cause(error)}") from None
    source.architecture.check_length(tokens, "--episode-tokens: an episode")
    frozen = open_frozen(config, source, None, weights=False, audit=False)
    check_settings(config, source, frozen)
    check_contexts(frozen, tokens)
    others = {role: each.architecture for role, each in frozen.items()}
    plan = MemoryPlan(config, source.architecture, target, prompt, source.adapter, others)
    return Search(plan, source, written, given), notes


def _lengths(config: Config, prompt: int, tokens: int) -> Changes:
    """Return the changes with which an episode may have so many tokens."""
    changes: Changes = {f"{config.agent_key(source)}.max_context_tokens": tokens for source in config.agents}
    if len(config.agents) < len(config.data.source_names) or config.rollout.max_new_tokens > tokens - prompt:
        changes["rollout.max_new_tokens"] = tokens - prompt
    return changes


def _stretch(model: Architecture, config: Config, tokens: int) -> Changes:
    """Return the YaRN that such episodes need, if the model has one rope, which its makers have not scaled."""
    if tokens <= model.max_positions or len(model.ropes) != 1:
        return {}
    given = config.model.rope_scaling.get("factor")
    if (model.ropes[0].stretched_to and not given) or model.ropes[0].changes_after:
        return {}
    factor = math.ceil(4 * (given or 1) * tokens / model.max_positions) / 4
    return {"model.rope_scaling.rope_type": "yarn", "model.rope_scaling.factor": factor}


def _cause(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, "))))
