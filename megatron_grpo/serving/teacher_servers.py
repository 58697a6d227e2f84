"""A teacher behind vLLM servers. They are only asked, so stock ones do, and runs can share them."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from http import HTTPStatus
from typing import Any, TypeVar

import numpy as np

from megatron_grpo.chat.codec import Codec
from megatron_grpo.chat.vocabulary import ONE_TURN, Difference, check_differences, compare_served_turn
from megatron_grpo.config.sections.vllm import VllmConfig
from megatron_grpo.engines.loop import BackgroundLoop, together
from megatron_grpo.engines.vllm.fleet import Fleet
from megatron_grpo.engines.vllm.generation import RETRY_DELAYS
from megatron_grpo.engines.vllm.protocol import SCORING_ROUTE, UnusableError, read_scores, scoring_body
from megatron_grpo.engines.vllm.server import HttpReply, Server, ServerLostError
from megatron_grpo.errors import InputError, RunError
from megatron_grpo.parallel import heartbeat
from megatron_grpo.records import TEACHER_LOGPROBS, Group, Row

T = TypeVar("T")
_IN_FLIGHT = 64  # for each server, over all leaders. With few waiting there, a slow answer means a server that hangs
_DECODED_AT_ONCE = 8192
TEXT_ONLY = "teacher.urls: servers score only text, and this run has images; load the teacher with teacher.path"


class _RefusedError(RunError):
    """The server takes the request for a bad one."""


class TeacherServers:
    """One on each leader. It has a loop of its own, and so works beside any engine."""

    def __init__(self, urls: Sequence[str], settings: VllmConfig, leaders: int, warns: bool) -> None:
        self._settings = settings
        self._fleet = Fleet([Server(url, settings.timeout) for url in urls], warns)
        self._slots = asyncio.Semaphore(max(1, _IN_FLIGHT * len(self._fleet.servers) // leaders))
        self._load = dict.fromkeys(self._fleet.servers, 0)
        self._last_id = 0  # of the teacher's vocabulary, or of the student's if that is shorter
        self._loop = BackgroundLoop()

    def connect(self, vocab_size: int, max_tokens: int, codec: Codec | None) -> None:
        """Refuse servers that cannot teach this student. One leader gives the `codec`."""
        names = set()
        for server in self._fleet.servers:
            self._loop.run(server.wait_until_healthy(self._settings.start_timeout, "teacher.urls"))
            names.add(self._loop.run(_describe(server, max_tokens)))
            if codec:
                ids = sorted(codec.tokenizer.get_vocab().values())
                check_differences(self._differences(server, codec.tokenizer, ids), f"teacher.urls: {server}")
        if len(names) > 1:
            raise InputError(f"teacher.urls: the servers hold different models: {', '.join(sorted(names))}")
        self._last_id = self._loop.run(_last_id(first := self._fleet.servers[0], vocab_size))
        if codec:
            turn = self._loop.run(_render_turn(first))
            compare_served_turn(turn, codec.tokenizer, codec.stop_ids, f"teacher.urls: {first}")

    async def annotate(self, group: Group) -> Group:
        """Add the teacher's log-probs to each row that has a loss token. It may be awaited on any loop."""
        rows = together(self._annotate(row) for episode in group for row in episode.rows)
        done = iter(await asyncio.wrap_future(self._loop.start(rows)))
        return tuple(replace(episode, rows=tuple(next(done) for _ in episode.rows)) for episode in group)

    def close(self) -> None:
        self._loop.close(lambda: together(server.close() for server in self._fleet.servers))

    async def _annotate(self, row: Row) -> Row:
        if not row.loss_tokens:
            return row
        if row.images:
            raise InputError(TEXT_ONLY)
        needed = int(np.flatnonzero(row.loss_mask)[-1]) + 1
        ids = np.concatenate([row.prompt_ids, row.completion_ids[:needed]])
        async with self._slots:
            scores = await self._score(ids.clip(max=self._last_id).tolist())
        logprobs = np.full(len(row.completion_ids), np.nan, np.float32)
        logprobs[:needed] = scores[-needed:]
        logprobs[row.completion_ids > self._last_id] = np.nan
        return row.with_value(TEACHER_LOGPROBS, logprobs)

    async def _score(self, ids: list[int]) -> list[float]:
        while True:
            self._fleet.require_one()
            server = min(self._fleet.alive, key=self._load.__getitem__)
            self._load[server] += 1
            try:
                return await server.unless_lost(_score_on(server, ids))
            except ServerLostError as error:
                self._fleet.lose(server, f"teacher.urls: {error}")
            finally:
                self._load[server] -= 1
                heartbeat.beat()

    def _differences(self, server: Server, tokenizer: Any, ids: list[int]) -> Iterator[Difference]:
        """A server cannot list its tokens, but it can spell many at once. Stretches that differ are halved."""
        if len(ids) <= _DECODED_AT_ONCE:
            ours, theirs = tokenizer.decode(ids), self._loop.run(_spell(server, ids))
            if ours.lstrip(" ") == theirs.lstrip(" "):  # tokenizer classes differ in the space before a text
                return
            if len(ids) == 1:
                yield ids[0], ours, theirs or None
                return
        for half in (ids[: len(ids) // 2], ids[len(ids) // 2 :]):
            yield from self._differences(server, tokenizer, half)


async def _describe(server: Server, max_tokens: int) -> str:
    """The name of its model."""
    reply = await server.ask("GET", "/v1/models")
    try:
        card = json.loads(reply.content)["data"][0]
        name, context = str(card["root"]), int(card["max_model_len"])
    except (ValueError, LookupError, TypeError):
        advice = "; set VLLM_API_KEY" if reply.status == HTTPStatus.UNAUTHORIZED else ""
        raise InputError(f"teacher.urls: {server} answered /v1/models with {reply}{advice}") from None
    if context <= max_tokens:  # it must sample one token more
        raise InputError(
            f"teacher.urls: {server} has --max-model-len {context}, and the run needs {max_tokens + 1}; raise that, or "
            "lower data.max_prompt_tokens or, with an agent, agent.max_context_tokens"
        )
    return name.rstrip("/").rpartition("/")[2]  # nodes may keep it in different folders


async def _render_turn(server: Server) -> str:
    """Empty for a model with no chat template. No route names a server's EOS."""
    reply = await server.ask("POST", "/tokenize", {"messages": ONE_TURN, "add_generation_prompt": False})
    try:
        return await _spell(server, json.loads(reply.content)["tokens"])
    except (ValueError, LookupError, TypeError):
        return ""


async def _last_id(server: Server, vocab_size: int) -> int:
    """The largest id below `vocab_size` that it takes. It tells only by refusing the others."""
    await _score_on(server, [0, 0])
    taken, refused, trial = 0, vocab_size, vocab_size - 1
    while taken + 1 < refused:
        try:
            await _score_on(server, [0, trial])
            taken = trial
        except _RefusedError:
            refused = trial
        trial = (taken + refused) // 2
    return taken


async def _score_on(server: Server, ids: list[int]) -> list[float]:
    return await _ask(server, SCORING_ROUTE, scoring_body(ids), lambda reply: read_scores(reply, ids))


async def _spell(server: Server, ids: list[int]) -> str:
    """Of an id that it lacks, a server leaves the text out, or refuses the request."""
    try:
        return await _ask(server, "/detokenize", {"tokens": ids}, _read_text)
    except _RefusedError:
        return ""


def _read_text(reply: HttpReply) -> str:
    try:
        return str(json.loads(reply.content)["prompt"])
    except (ValueError, LookupError, TypeError):
        raise UnusableError(f"the answer holds no text ({reply})") from None


async def _ask(server: Server, path: str, body: Any, read: Callable[[HttpReply], T]) -> T:
    """It asks again after any fault but a refusal."""
    delays = list(RETRY_DELAYS)
    while True:
        try:
            reply = await server.ask("POST", path, body)
            if reply.status == HTTPStatus.BAD_REQUEST:
                raise _RefusedError(f"teacher.urls: {server} refused a request to {path}: {reply}")
            if not reply.is_success:
                raise UnusableError(str(reply))
            return read(reply)
        except UnusableError as error:
            if not delays:
                what = f"failed {path} in {len(RETRY_DELAYS) + 1} tries: {error}"
                raise await server.failure(what, ServerLostError) from None
        except ServerLostError:
            if not delays or not await server.is_healthy(min(server.timeout, 5)):
                raise
        await asyncio.sleep(delays.pop(0))
