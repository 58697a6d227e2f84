"""What is sent to vLLM's route for token ids, and which answers are accepted from it."""

import json
import math
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Any

from megatron_grpo.engines.vllm.server import HttpReply
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.models import Architecture
from megatron_grpo.models.choices import decode_choices
from megatron_grpo.records import Completion, Request, Sampling

ROUTE = "/inference/v1/generate"
SCORING_ROUTE = "/v1/completions"  # every server has it
_NOT_FINITE = -9999.0  # vLLM's stand-in for NaN and −inf
_MIN_TEMPERATURE = 0.01  # vLLM raises lower ones to this, with only a warning


@dataclass(frozen=True)
class WeightVersion:
    version: int
    run: str  # tells this run's weights from those of another, or of an earlier start, with the same version

    @property
    def label(self) -> str:
        return f"{self.version}-{self.run}"


class UnusableError(Exception):
    """This try failed, and another may not."""


def check_temperature(temperature: float) -> None:
    if 0 < temperature < _MIN_TEMPERATURE:
        raise InputError(f"vLLM cannot sample at temperature {temperature:g}; its least is {_MIN_TEMPERATURE}")


def request_body(request: Request, adapter: str | None = None) -> dict[str, Any]:
    sampling = request.sampling
    check_temperature(sampling.temperature)
    # Everything that a generation_config.json can set is spelled out, so an attached server's defaults never apply.
    parameters = {
        "seed": request.seed,
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "ignore_eos": True,  # stop on our ids alone
        "stop_token_ids": sorted(sampling.stop_ids),
        "logprobs": 0,  # of the sampled token only
        "detokenize": bool(sampling.stop_texts),
    }
    if sampling.stop_texts:  # one may be a special token, or hold one
        parameters |= {
            "stop": list(sampling.stop_texts),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
    return {"token_ids": request.prompt_ids, "sampling_params": parameters} | ({"model": adapter} if adapter else {})


def scoring_body(ids: list[int], adapter: str | None = None) -> dict[str, Any]:
    """Ask for the log-probs of a prompt, which vLLM takes at temperature 1 and without its prefix cache."""
    body = {"prompt": ids, "prompt_logprobs": 0, "max_tokens": 1, "temperature": 0.0}
    return body | ({"model": adapter} if adapter else {})


def is_logprob(value: float) -> bool:
    return _NOT_FINITE < value < 1e-3  # rounding can leave one just above 0


def read_scores(reply: HttpReply, ids: list[int]) -> list[float]:
    """The log-probs of all ids but the first."""
    if not reply.is_success:
        raise UnusableError(str(reply))
    try:
        entries = json.loads(reply.content)["choices"][0]["prompt_logprobs"]
        scores = [float(entry[str(id_)]["logprob"]) for id_, entry in zip(ids[1:], entries[1:], strict=True)]
    except (ValueError, LookupError, TypeError):
        raise UnusableError(f"the answer lacks the prompt's log-probs ({reply})") from None
    if broken := [score for score in scores if not is_logprob(score)]:
        raise UnusableError(f"it gave {broken[0]} as a log-prob")
    return scores


def read_completion(
    reply: HttpReply, request: Request, oldest: WeightVersion, server: str, routed: Architecture | None = None
) -> Completion:
    """Parse a reply to a request sent under the weights `oldest`. Raise `RunError` where a retry cannot help."""
    if reply.is_server_error or reply.status == HTTPStatus.TOO_MANY_REQUESTS:
        raise UnusableError(str(reply))
    if not reply.is_success:
        raise RunError(f"{server} refused {request.label}: {reply}")
    try:
        choice = json.loads(reply.content)["choices"][0]
        completion = _read_choice(choice, request.sampling, oldest, source := f"{server}, for {request.label},")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UnusableError(f"the answer is not a completion ({reply})") from None
    if routed is None or not request.sampling.keeps_routing:
        return completion
    try:
        routing = decode_choices(choice.get("routed_experts"), routed, len(request.prompt_ids) + len(completion.ids))
    except ValueError as error:
        raise RunError(f"{source} gave no usable routing: routed_experts {error}") from None
    return replace(completion, routing=routing)


def _read_choice(choice: dict[str, Any], sampling: Sampling, oldest: WeightVersion, source: str) -> Completion:
    ids, reason = choice["token_ids"], choice["finish_reason"]
    if reason not in ("stop", "length"):
        raise UnusableError(f"its finish reason was {reason}")
    versions = _read_versions(choice.get("weight_versions") or [], oldest)
    if reason == "stop":
        finished = ids[-1] in sampling.stop_ids or choice.get("stop_reason") in sampling.stop_texts
    else:
        finished = len(ids) == sampling.max_new_tokens
    if not finished:
        raise RunError(f"{source} ended early: {len(ids)} tokens and no stop token, with finish reason {reason}")
    logprobs = [entry and entry.get("logprob") for entry in (choice.get("logprobs") or {}).get("content") or ()]
    if len(logprobs) != len(ids):
        raise RunError(f"{source} gave {len(logprobs)} log-probs for {len(ids)} tokens")
    for position, value in enumerate(logprobs):
        if value is None or not math.isfinite(value) or value <= _NOT_FINITE:
            raise RunError(f"{source} gave no finite log-prob for token {position}; have the weights diverged?")
    if len(versions) != len(ids):
        raise UnusableError(f"it gave the weights' version for {len(versions)} of {len(ids)} tokens")
    return Completion(ids, logprobs, reason, versions)


def _read_versions(spans: list[dict[str, Any]], oldest: WeightVersion) -> list[int]:
    """Return each token's version. A newer one is fine: the first leader may resume before this one hears of a sync."""
    versions: list[int] = []
    for span in spans:
        version, _, run = span["version"].partition("-")
        if run != oldest.run or int(version) < oldest.version:
            raise UnusableError(
                f"it sampled from weights {span['version']}, not {oldest.label}; "
                "was it restarted, or is another run using it?"
            )
        if span["start"] == len(versions):
            versions += [int(version)] * (span["end"] - span["start"])
    return versions
