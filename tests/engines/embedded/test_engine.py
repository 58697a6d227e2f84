import asyncio
import random
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from megatron_grpo.config.sections.training import RolloutConfig
from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.embedded import EmbeddedEngine, batch, cache, prefill
from megatron_grpo.engines.embedded import engine as engine_module
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.draft import Draft
from megatron_grpo.engines.embedded.graphs import Graphs
from megatron_grpo.engines.embedded.memory_budget import CacheLimits, MemoryBudget
from megatron_grpo.engines.loop import together
from megatron_grpo.errors import RunError
from megatron_grpo.kernels.attention import decoding
from megatron_grpo.models import open_model
from megatron_grpo.models.layers.site import ResidualStream
from megatron_grpo.records import Request, Sampling
from megatron_grpo.sync.buckets import Bucket
from tests.support import oracle
from tests.support.embedded import (
    CPU,
    PATIENCE,
    REQUESTS,
    SAMPLING,
    SYSTEM,
    assert_logprobs_match_transformers,
    assert_sampled_from,
    buckets_of,
    complete,
    open_engine,
    rest,
    start,
)
from tests.support.sweep import swept_after
from tests.support.tiny import FAMILY_SIZES, GEMMA4_EXPERTS, GEMMA4_SMALL, tiny_tokenizer

SHORT = Sampling(max_new_tokens=6, temperature=1.0, stop_ids=frozenset())
ENDLESS = replace(SHORT, max_new_tokens=10**6)


@pytest.fixture
def engine_for():
    engines = []
    yield lambda *arguments: engines.append(open_engine(*arguments)) or engines[-1]
    for engine in engines:
        engine.close()


class Passes:
    """The tokens of each forward pass. `before[n]` is called on the compute thread as pass n starts."""

    def __init__(self):
        self.sizes, self.before = [], {}

    def hold(self, number):
        """Events: the pass has been reached, and it may go on."""
        reached, go_on = threading.Event(), threading.Event()
        self.before[number] = lambda: (reached.set(), go_on.wait(PATIENCE))
        return reached, go_on


@pytest.fixture
def passes(monkeypatch):
    passes, forward = Passes(), Decoder.forward

    def counted(self, tokens, *arguments):
        passes.before.pop(len(passes.sizes), lambda: None)()
        passes.sizes.append(len(tokens))
        return forward(self, tokens, *arguments)

    monkeypatch.setattr(Decoder, "forward", counted)
    return passes


@pytest.fixture(params=[0, 1], ids=["in step", "a step ahead"])
def lead(request, monkeypatch):
    """A GPU's pace, without its graphs. tests/end_to_end/gpu/test_sampler.py has those."""
    monkeypatch.setattr(engine_module, "_pace", lambda device, kernels: (Graphs(device, None), request.param))
    return request.param


def limit_slots(monkeypatch, slots):
    measure = MemoryBudget.measure
    monkeypatch.setattr(MemoryBudget, "measure", lambda room, size: CacheLimits(measure(room, size).rows, slots))


def settle(engine):
    """Let the loop run all that is ready, and what that sets off."""
    for _ in range(5):
        engine.loop.run(asyncio.sleep(0))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in FAMILY_SIZES),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("gemma4_text", GEMMA4_SMALL | GEMMA4_EXPERTS),
    ],
)
def test_logprobs_match_transformers(tiny_model, family, overrides):
    assert_logprobs_match_transformers(tiny_model(family, **overrides))


@pytest.mark.parametrize(
    ("family", "max_sequences", "slots"),
    [("llama", 1, 999), ("llama", 3, 999), ("llama", 7, 60), ("gpt_oss", 5, 70), ("qwen3_5_text", 4, 55)],
)
def test_any_tree_of_prompts_matches_transformers(
    tiny_model, engine_for, monkeypatch, lead, family, max_sequences, slots
):
    """Prompts repeat, branch and end inside each other, across chunks and passes, as rows come, go and wait."""
    limit_slots(monkeypatch, slots)
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", {"cpu": 4000})
    monkeypatch.setattr(prefill, "_MOST_TOKENS", {"cpu": 9})
    monkeypatch.setattr(prefill, "_MOST_KEYS", 40)
    monkeypatch.setattr(batch, "_HEADROOM", 2)
    monkeypatch.setattr(cache, "_LEAST_WIDTH", 4)
    draw, engine, known = random.Random(max_sequences), engine_for(tiny_model(family), max_sequences), [SYSTEM]
    for _ in range(3):
        requests = []
        for _ in range(12):
            base = draw.choice(known[-8:])
            prompt = base[: draw.choice([None, draw.randint(1, len(base))])] + [3, 4, 5][: draw.randrange(4)]
            settings = Sampling(draw.randint(1, 12), draw.choice([0.2, 1.0]), SAMPLING.stop_ids)
            requests.append(Request("a", prompt, settings, draw.randrange(3)))
            known.append(prompt)
        completions = complete(engine, requests)
        tolerance = 1e-4 if family == "qwen3_5_text" else 3e-5  # transformers' delta rule is float32 too
        assert_sampled_from({3: oracle.load(tiny_model(family))}, requests, completions, tolerance)
        known += [request.prompt_ids + done.ids for request, done in zip(requests, completions, strict=True)]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_a_full_cache_sets_rows_aside_and_changes_no_sample(
    tiny_model, engine_for, monkeypatch, passes, caplog, lead, family
):
    requests = [replace(each, sampling=replace(SHORT, max_new_tokens=30)) for each in REQUESTS[2:6]]
    expected, roomy = complete(engine_for(tiny_model(family), None, "moe" in family), requests), sum(passes.sizes)
    monkeypatch.setattr(batch, "_HEADROOM", 2)
    for slots in (110, 10):  # the second is too small for any one of them
        limit_slots(monkeypatch, slots)
        passes.sizes.clear()
        engine = engine_for(tiny_model(family), None, "moe" in family)
        for done, wanted in zip(complete(engine, requests), expected, strict=True):
            assert done.ids == wanted.ids
            assert done.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
            assert done.routing is None or done.routing.tolist() == wanted.routing.tolist()
        assert sum(passes.sizes) > roomy
        assert engine._batch._cache.slots.size <= max(slots, 37 + 30 + 2)
    assert caplog.text.count("has memory for 10 tokens, so only 1 of 4 completions") == 1


@pytest.mark.parametrize("family", swept_after(1, ["qwen3_5_moe_text", "gpt_oss"]))
def test_random_arrivals_cancellations_and_syncs_lose_nothing(tiny_model, engine_for, monkeypatch, lead, family):
    finished = []
    for draw in map(random.Random, range(8)):
        monkeypatch.setattr(batch, "_HEADROOM", draw.choice([1, 256]))
        limit_slots(monkeypatch, draw.choice([0, 30, 60, 999]))
        rows, known, running = engine_for(tiny_model(family), draw.choice([2, 5, 30]), True)._batch, [SYSTEM[:9]], []
        for step in range(2000):
            arrived = []
            if step < 15 and draw.random() < 0.4:
                prompt = draw.choice(known)[: draw.choice([None, None, 1, 5])] + [3, 4][: draw.randrange(3)]
                settings = Sampling(draw.randint(1, 9), 0.7, frozenset(range(0, 260, 8)))
                arrived = [Draft(Request("a", prompt, settings, draw.randrange(3)), None) for _ in range(2)]
            cancelled = {draft for draft in running + arrived if draw.random() < 0.02}
            if step < 30 and draw.random() < 0.06:
                draw.choice([rows.forget, rows.free])()
            ended = rows.step(arrived, cancelled, 3)
            running = [draft for draft in running + arrived if draft not in cancelled and draft not in ended]
            finished += [(draft.request, done) for draft, done in ended.items()]
            known += [draft.cache_keys() for draft in ended]
            if step >= 15 and not running:
                break
        assert not running
        rows.forget()  # which checks that every slot and lane has come back
    assert_sampled_from({3: oracle.load(tiny_model(family))}, *zip(*finished, strict=True), 3e-4)


def test_by_default_all_that_fit_decode_at_once_in_one_allocation(tiny_model, engine_for, passes, monkeypatch):
    grown, grow = [], cache.Cache.grow_slots
    monkeypatch.setattr(cache.Cache, "grow_slots", lambda self, size: (grown.append(size), grow(self, size)))
    complete(engine_for(tiny_model()), [Request("a", SYSTEM, SHORT, seed) for seed in range(300)])
    assert passes.sizes == [len(SYSTEM) - 1, *[300] * 6]
    assert grown == [len(SYSTEM) + 300 * 6]


def test_the_room_is_shared_between_rows_and_their_tokens(tiny_model):
    model = open_model(tiny_model("qwen3_5_text")).architecture
    small, large = (MemoryBudget(model, RolloutConfig(cache_gib=gib), CPU, 200).measure(256) for gib in (0.001, 1))
    assert 1 < small.rows < large.rows == 1024
    assert 200 * small.rows <= small.slots < (2**20 - small.rows * model.row_state_bytes) / 256
    assert 2**29 < large.slots * 256 + large.rows * model.row_state_bytes < 2**30


def test_a_step_ahead_costs_one_token_for_each_stop_and_none_at_the_limit(tiny_model, engine_for, passes, lead):
    completions = complete(engine_for(tiny_model()))
    past_stops = sum(len(done.ids) < 70 for done in completions)
    assert sum(passes.sizes[1:]) == sum(len(done.ids) for done in completions) + lead * past_stops


def test_a_next_turn_goes_on_from_the_recurrent_state_of_the_last(tiny_model, engine_for, passes, lead):
    engine = engine_for(tiny_model("qwen3_5_text"))
    (first,) = complete(engine, [Request("a", SYSTEM, SHORT, 0)])
    (stopped,) = complete(engine, [Request("a", SYSTEM, replace(SHORT, stop_ids=frozenset(first.ids[2:3])), 0)])
    for done, computed in ((first, 2), (stopped, 2 - lead)):
        passes.sizes.clear()
        requests = [Request("a", [*SYSTEM, *done.ids, 8, 9], SHORT, 1)]
        assert_sampled_from({3: oracle.load(tiny_model("qwen3_5_text"))}, requests, complete(engine, requests), 1e-4)
        assert passes.sizes[0] == computed


def test_recurrent_states_do_not_pile_up_over_an_episodes_turns(tiny_model, engine_for):
    engine, prompts = engine_for(tiny_model("qwen3_5_text"), 2), [[*SYSTEM, 5], [*SYSTEM, 6]]
    for turn in range(6):
        requests = [Request("a", prompt, SHORT, turn) for prompt in prompts]
        completions = complete(engine, requests)
        prompts = [[*prompt, *done.ids, 8] for prompt, done in zip(prompts, completions, strict=True)]
    assert_sampled_from({3: oracle.load(tiny_model("qwen3_5_text"))}, requests, completions)
    cached = {node for _, last in engine._batch._finished for node in last.path_to_root()}
    assert sum(bool(node.states) for node in cached) == 4 < len(cached)


def test_routing_is_that_of_transformers_from_the_cache_too(tiny_model, lead):
    folder, requests = tiny_model("glm4_moe"), [Request("a", SYSTEM[:length], SHORT, length) for length in (30, 12, 30)]
    with closing(open_engine(folder, 2, keeps_routing=True)) as engine:
        completions = complete(engine, requests)
        requests.append(Request("a", [*SYSTEM, *completions[0].ids, 8, 9], SHORT, 1))
        completions += complete(engine, requests[-1:])
    for request, done in zip(requests, completions, strict=True):
        whole = {"prompt_ids": request.prompt_ids[:1], "completion_ids": request.prompt_ids[1:] + done.ids, "reward": 0}
        assert done.routing.tolist() == oracle.forward(oracle.load(folder), whole)[3].sort().values.tolist()


def test_float32_logits_are_not_rounded(tiny_model):
    source = open_model(tiny_model())
    context = EngineContext(source.folder, source.architecture.streamed(), torch.bfloat16, CPU, 200)
    with closing(EmbeddedEngine(source.architecture, context, RolloutConfig(), float32_logits=True)) as engine:
        decoder, hidden, head = engine._batch._decoder, torch.ones(3, 32).bfloat16(), torch.randn(261, 32).bfloat16()
        decoder.weights.tensors |= {"final_norm.weight": hidden[0], "embedding.weight": head}
        logits = decoder.logits(ResidualStream(hidden))
    torch.testing.assert_close(logits.double(), hidden.double() @ head.double().T, rtol=0, atol=1e-5)


def test_completions_end_at_any_stop_id_and_keep_it(tiny_model, engine_for, lead):
    completions = complete(engine_for(tiny_model()))
    assert {done.finish_reason for done in completions} == {"stop", "length"}
    for done in completions:
        assert not SAMPLING.stop_ids & set(done.ids[:-1])
        assert done.ids[-1] in SAMPLING.stop_ids if done.finish_reason == "stop" else len(done.ids) == 70
        assert done.versions == [3] * len(done.ids)


def test_a_stop_id_in_the_last_place_is_not_a_truncation(tiny_model, engine_for):
    engine = engine_for(tiny_model())
    request, stopped = next(pair for pair in zip(REQUESTS, complete(engine), strict=True) if len(pair[1].ids) < 70)
    (again,) = complete(engine, [replace(request, sampling=replace(SAMPLING, max_new_tokens=len(stopped.ids)))])
    assert (again.ids, again.finish_reason) == (stopped.ids, "stop")


def test_a_sample_depends_on_its_request_and_not_on_its_batch(tiny_model, engine_for):
    settings = [{"temperature": 0.0}, {"top_k": 5}, {"top_p": 0.5}]
    requests = REQUESTS + [replace(REQUESTS[0], sampling=replace(SAMPLING, **changes)) for changes in settings]

    def ids(requests, max_sequences):
        return [done.ids for done in complete(engine_for(tiny_model(), max_sequences), requests)]

    at_once = ids(requests, 64)
    assert at_once == ids(requests, 1) == ids(requests, 4) == ids(requests[::-1], 64)[::-1]
    assert len(set(map(tuple, at_once))) == len(requests)


@pytest.mark.parametrize("max_sequences", [1, 4, 64])
def test_each_distinct_token_is_computed_once(tiny_model, engine_for, passes, max_sequences):
    """But a prompt's last one, which is each row's first step."""
    completions = complete(engine_for(tiny_model(), max_sequences))
    assert sum(passes.sizes) == len(SYSTEM) + 6 + 3 + sum(len(done.ids) for done in completions)


def test_a_next_turn_computes_only_its_new_tokens_until_a_rest(tiny_model, engine_for, passes):
    engine, requests = engine_for(tiny_model()), [Request("a", SYSTEM, SHORT, seed) for seed in range(3)]
    for _ in range(3):
        pairs = zip(requests, complete(engine, requests), strict=True)
        requests = [replace(request, prompt_ids=request.prompt_ids + done.ids + [8, 9]) for request, done in pairs]
    assert passes.sizes[::7] == [len(SYSTEM) - 1, 3 * 2, 3 * 2]  # the last sampled token, and one more
    assert_sampled_from({3: oracle.load(tiny_model())}, requests, complete(engine, requests))
    engine.loop.run(rest(engine))
    complete(engine, requests[:1])
    assert passes.sizes[-7] == len(requests[0].prompt_ids) - 1


def test_the_oldest_finished_sequences_are_evicted(tiny_model, engine_for, passes):
    engine = engine_for(tiny_model(), 2)
    requests = [Request("a", [first, *SYSTEM], SHORT, 0) for first in range(20)]
    complete(engine, requests)
    assert engine._batch._cache.slots.size <= 2 * 4 * (31 + 6)
    for request, prefilled in [(requests[-2], []), (requests[-3], [30])]:
        passes.sizes.clear()
        complete(engine, [request])
        assert passes.sizes == prefilled + [1] * 6


def test_a_waiting_request_joins_when_one_leaves(tiny_model, engine_for, passes):
    requests = [Request("a", [n] * 5, replace(SHORT, max_new_tokens=n), n) for n in (8, 2, 3)]
    completions = complete(engine_for(tiny_model(), 2), requests)
    assert passes.sizes == [8, 2, 2, 4, 2, 2, 2, 1, 1, 1]
    assert_sampled_from({3: oracle.load(tiny_model())}, requests, completions)


def test_a_late_request_joins_the_running_ones(tiny_model, engine_for, passes):
    engine, requests = engine_for(tiny_model()), [Request("a", SYSTEM, SHORT, seed) for seed in range(2)]
    reached, go_on = passes.hold(2)
    early = start(engine, requests[:1])
    assert reached.wait(PATIENCE)
    late = start(engine, requests[1:])
    settle(engine)
    go_on.set()
    assert_sampled_from({3: oracle.load(tiny_model())}, requests, early.result(PATIENCE) + late.result(PATIENCE))
    assert passes.sizes == [len(SYSTEM) - 1, 1, 1, 2, 2, 2, 2, 1, 1]


def test_bits_depend_on_neither_timing_nor_what_came_before_a_rest(tiny_model, engine_for, passes, lead):
    def run(engine, delay):
        async def episode(request):
            time.sleep(delay)  # the compute thread could start meanwhile
            return await engine.sample(request)

        passes.sizes.clear()
        groups = (together(map(episode, REQUESTS[at : at + 2])) for at in range(0, len(REQUESTS), 2))
        return engine.loop.run(together(groups)), list(passes.sizes)

    expected, engine = run(engine_for(tiny_model(), 4), 0), engine_for(tiny_model(), 4)
    complete(engine, REQUESTS[::-1])
    engine.loop.run(rest(engine))
    passes.before = {number: lambda: time.sleep(0.003) for number in range(0, 200, 7)}
    assert run(engine, 0.01) == expected


def test_cancelled_requests_free_their_rows(tiny_model, engine_for, passes, lead):
    engine, kept = engine_for(tiny_model(), 2), [Request("a", SYSTEM, SHORT, seed) for seed in range(2)]
    reached, go_on = passes.hold(2)
    endless = start(engine, [Request("a", [first, 6], ENDLESS, 0) for first in range(3)])  # the third waits
    assert reached.wait(PATIENCE)
    waiting = start(engine, kept)
    endless.cancel()
    settle(engine)
    go_on.set()
    assert_sampled_from({3: oracle.load(tiny_model())}, kept, waiting.result(PATIENCE))
    assert passes.sizes == [2, 2, 2, len(SYSTEM) - 1, *[2] * 6]
    assert list(engine._batch._prefixes._root.children) == SYSTEM[:1]


def test_weights_change_under_running_requests(tiny_model, engine_for, passes, lead):
    folders = {3: tiny_model(), 4: tiny_model(seed=1)}
    engine, requests = engine_for(folders[3], 2), [Request("a", SYSTEM, SHORT, seed) for seed in range(4)]
    reached, go_on = passes.hold(3 + lead)
    running = start(engine, requests[:3])
    assert reached.wait(PATIENCE)
    ask = engine.loop.start

    def ask_and_go_on(work):  # so the pause is asked for as the third token arrives
        del engine.loop.start
        future = ask(work)
        settle(engine)
        go_on.set()
        return future

    engine.loop.start = ask_and_go_on
    with engine.paused():
        late = start(engine, requests[3:])
        engine.load_weights(buckets_of(folders[4]), version=4)
        settle(engine)
        assert len(passes.sizes) == 4 + lead
    completions = running.result(PATIENCE) + late.result(PATIENCE)
    assert [done.versions for done in completions] == [[3, 3, 3, 4, 4, 4]] * 2 + [[4] * 6] * 2
    assert_sampled_from({version: oracle.load(folder) for version, folder in folders.items()}, requests, completions)
    assert passes.sizes[4 + lead] <= len(SYSTEM) + 2 * 2


def test_an_error_fails_the_requests_and_not_the_engine(tiny_model, engine_for, passes):
    engine = engine_for(tiny_model(), 4)
    passes.before[3] = lambda: 1 / 0
    results = engine.loop.run(outcomes(engine, REQUESTS))
    assert all(isinstance(outcome, ZeroDivisionError) for outcome in results[4:])
    assert complete(engine) == complete(engine_for(tiny_model(), 4))
    with pytest.raises(RunError, match="the prompt of b has no tokens"):
        complete(engine, [Request("b", [], SHORT, 0)])


async def outcomes(engine, requests):
    return await asyncio.gather(*map(engine.sample, requests), return_exceptions=True)


def test_closing_ends_requests_and_threads(tiny_model, engine_for, passes):
    threads, engine, reached = set(threading.enumerate()), engine_for(tiny_model()), threading.Event()
    passes.before[2] = reached.set
    endless = start(engine, [Request("a", SYSTEM, ENDLESS, 0)])
    assert reached.wait(PATIENCE)
    engine.close()
    assert endless.cancelled()
    assert not {thread.name for thread in set(threading.enumerate()) - threads} & {"rollouts", "decoding_0"}


def test_a_stop_text_ends_a_completion_with_the_token_that_completes_it(tiny_model, engine_for):
    engine, tokenizer = engine_for(tiny_model()), tiny_tokenizer()
    request = Request("a", SYSTEM, replace(SHORT, max_new_tokens=120), 0)
    (whole,) = complete(engine, [request])
    text = tokenizer.decode(whole.ids)
    stop = next(text[at : at + 2] for at in range(20, len(text)) if text[at : at + 2].isascii())
    length = next(n for n in range(121) if stop in tokenizer.decode(whole.ids[:n]))
    stopping = replace(request, sampling=replace(request.sampling, stop_texts=("never said", stop)))
    stopped, other = complete(engine, [stopping, request])
    assert (stopped.ids, stopped.finish_reason) == (whole.ids[:length], "stop")
    assert (other.ids, other.finish_reason) == (whole.ids, "length")


@torch.no_grad()
def test_greedy_and_truncated_samples_have_the_logprobs_of_the_whole_vocabulary(tiny_model, engine_for):
    settings = {"temperature": 0.0}, {"temperature": 0.5, "top_k": 1}, {"temperature": 2.0, "top_p": 1e-6}
    requests = [Request("a", SYSTEM, replace(SHORT, **changes), 0) for changes in settings]
    for request, done in zip(requests, complete(engine_for(tiny_model("granite")), requests), strict=True):
        logits = oracle.load(tiny_model("granite"))(torch.tensor([SYSTEM + done.ids])).logits[0, len(SYSTEM) - 1 : -1]
        logprobs, tokens = (logits / (request.sampling.temperature or 1)).log_softmax(1).max(1)
        assert (done.ids, done.logprobs) == (tokens.tolist(), pytest.approx(logprobs.tolist(), abs=3e-5))


def test_a_sync_replaces_everything_and_a_missing_tensor_is_named(tiny_model, engine_for):
    engine, buckets = engine_for(tiny_model("qwen2")), buckets_of(tiny_model("qwen2"))
    before = complete(engine)
    engine.load_weights([Bucket(each.shapes, each.data * torch.nan) for each in buckets], version=2)
    engine.load_weights(buckets, version=3)
    assert complete(engine) == before
    name = "model.layers.1.self_attn.k_proj.weight"
    endless = start(engine, [Request("a", SYSTEM, ENDLESS, 0)])
    with pytest.raises(RunError, match=f"ended without {name}"):
        engine.load_weights([bucket for bucket in buckets if name not in bucket.shapes], version=4)
    for refused in (endless, start(engine, REQUESTS)):
        with pytest.raises(RunError, match="no complete set of weights"):
            refused.result(PATIENCE)
    with pytest.raises(RunError, match="twice"):
        engine.load_weights(buckets + buckets[:1], version=4)


def test_new_weights_load_in_place_and_replace_the_cached_keys(tiny_model, engine_for):
    first, second = tiny_model("llama"), tiny_model("llama", seed=1)
    engine = engine_for(first)
    before, tensors = complete(engine), dict(engine._weights.tensors)
    engine.load_weights(buckets_of(second), version=3)
    assert all(tensor is engine._weights.tensors[name] for name, tensor in tensors.items())
    assert complete(engine) == complete(engine_for(second)) != before
