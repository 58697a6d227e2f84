import asyncio
import random
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, decoders, models

from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.embedded import EmbeddedEngine, attention, prefill
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.prefixes import PrefixTree
from megatron_grpo.engines.embedded.sampling import sample_tokens
from megatron_grpo.engines.embedded.stop_texts import StopTexts
from megatron_grpo.engines.embedded.storage import Pool, Tails
from megatron_grpo.engines.loop import together
from megatron_grpo.errors import RunError
from megatron_grpo.models import open_model
from megatron_grpo.records import Request, Sampling
from megatron_grpo.sync.buckets import Bucket
from megatron_grpo.sync.folder import read_buckets
from tests import oracle
from tests.tiny import FAMILY_SIZES, tiny_tokenizer

CPU = torch.device("cpu")
PATIENCE = 120  # seconds, after which a test has hung
SAMPLING = Sampling(max_new_tokens=70, temperature=0.7, stop_ids=frozenset({2, 7, 40, 99}))
SHORT = Sampling(max_new_tokens=6, temperature=1.0, stop_ids=frozenset())
ENDLESS = replace(SHORT, max_new_tokens=10**6)
SYSTEM = list(range(10, 40))
GROUPS = [([5], (1, 2, 3)), ([*SYSTEM, *range(40, 47)], (4, 5, 6, 7, 8)), ([*SYSTEM, 9, 260, 8, 7], (9, 2**62 + 9))]
REQUESTS = [Request("a", prompt, SAMPLING, seed) for prompt, seeds in GROUPS for seed in seeds]


def buckets_of(folder):
    return list(read_buckets(open_model(folder), torch.float32, CPU, bucket_bytes=1))


def open_engine(folder, max_sequences=64, keeps_routing=False):
    source = open_model(folder)
    context = EngineContext(source.folder, source.architecture.streamed(), torch.float32, CPU, 200)
    context = replace(context, routed=source.architecture if keeps_routing else None)
    engine = EmbeddedEngine(source.architecture, context, max_sequences)
    engine.load_weights(buckets_of(folder), version=3)
    return engine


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
    passes, forward = Passes(), Decoder.hidden_states

    def counted(self, tokens, *arguments):
        passes.before.pop(len(passes.sizes), lambda: None)()
        passes.sizes.append(len(tokens))
        return forward(self, tokens, *arguments)

    monkeypatch.setattr(Decoder, "hidden_states", counted)
    return passes


def start(engine, requests):
    return engine.loop.start(together(engine.sample(request) for request in requests))


def complete(engine, requests=REQUESTS):
    return start(engine, requests).result(PATIENCE)


def settle(engine):
    """Let the loop run all that is ready, and what that sets off."""
    for _ in range(5):
        engine.loop.run(asyncio.sleep(0))


@torch.no_grad()
def assert_sampled_from(models_by_version, requests, completions, tolerance=3e-5):
    """Each token has transformers' log-prob under its version, and is where its seed's uniform falls."""
    for request, done in zip(requests, completions, strict=True):
        ids, stream = torch.tensor([request.prompt_ids + done.ids]), random.Random(request.seed)
        logits = {version: models_by_version[version](ids).logits[0] for version in set(done.versions)}
        for index, (token, logprob, version) in enumerate(zip(done.ids, done.logprobs, done.versions, strict=True)):
            expected = (logits[version][len(request.prompt_ids) - 1 + index] / request.sampling.temperature).softmax(0)
            assert logprob == pytest.approx(expected[token].log().item(), abs=tolerance)
            assert expected[:token].sum() - 1e-4 <= stream.random() <= expected[: token + 1].sum() + 1e-4


def assert_logprobs_match_transformers(folder):
    with closing(open_engine(folder)) as engine:
        assert_sampled_from({3: oracle.load(folder)}, REQUESTS, complete(engine))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        *((family, {}) for family in FAMILY_SIZES),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_logprobs_match_transformers(tiny_model, family, overrides):
    assert_logprobs_match_transformers(tiny_model(family, **overrides))


def unfused(query, entries, mask, scale):
    return attention.attend_unfused(query, *entries, mask, scale)


@pytest.mark.parametrize("attend", [attention.attend, unfused], ids=["cpu", "as on cuda"])
@pytest.mark.parametrize(
    ("family", "max_sequences"), [("llama", 1), ("llama", 3), ("llama", 7), ("gpt_oss", 5), ("qwen3_5_text", 4)]
)
def test_any_tree_of_prompts_matches_transformers(tiny_model, engine_for, monkeypatch, attend, family, max_sequences):
    """Prompts repeat, branch and end inside each other, across tiles and passes, as rows come and go."""
    monkeypatch.setattr(attention, "attend", attend)
    monkeypatch.setattr(attention, "_TILE_KEYS", 4)
    monkeypatch.setattr(prefill, "_MOST_TOKENS", 9)
    monkeypatch.setattr(prefill, "_MOST_KEYS", 40)
    draw, engine, known = random.Random(max_sequences), engine_for(tiny_model(family), max_sequences), [SYSTEM]
    for _ in range(3):
        requests = []
        for _ in range(12):
            base = draw.choice(known[-8:])
            prompt = base[: draw.choice([None, draw.randint(1, len(base))])] + [3, 4, 5][: draw.randrange(4)]
            sampling = Sampling(draw.randint(1, 12), draw.choice([0.2, 1.0]), SAMPLING.stop_ids)
            requests.append(Request("a", prompt, sampling, draw.randrange(3)))
            known.append(prompt)
        completions = complete(engine, requests)
        tolerance = 1e-4 if family == "qwen3_5_text" else 3e-5  # transformers' delta rule is float32 too
        assert_sampled_from({3: oracle.load(tiny_model(family))}, requests, completions, tolerance)
        known += [request.prompt_ids + done.ids for request, done in zip(requests, completions, strict=True)]


def test_a_next_turn_goes_on_from_the_recurrent_state_of_the_last(tiny_model, engine_for, passes):
    engine = engine_for(tiny_model("qwen3_5_text"))
    (first,) = complete(engine, [Request("a", SYSTEM, SHORT, 0)])
    passes.sizes.clear()
    complete(engine, [Request("a", [*SYSTEM, *first.ids, 8, 9], SHORT, 1)])
    assert passes.sizes[0] == 3


def test_recurrent_states_do_not_pile_up_over_an_episodes_turns(tiny_model, engine_for):
    engine, prompts = engine_for(tiny_model("qwen3_5_text"), 2), [[*SYSTEM, 5], [*SYSTEM, 6]]
    for turn in range(6):
        requests = [Request("a", prompt, SHORT, turn) for prompt in prompts]
        completions = complete(engine, requests)
        prompts = [[*prompt, *done.ids, 8] for prompt, done in zip(prompts, completions, strict=True)]
    assert_sampled_from({3: oracle.load(tiny_model("qwen3_5_text"))}, requests, completions)
    cached = {node for _, last in engine._batch._finished for node in last.lineage()}
    assert sum(bool(node.memories) for node in cached) == 4 < len(cached)


def test_routing_is_that_of_transformers_from_the_cache_too(tiny_model):
    folder, requests = tiny_model("glm4_moe"), [Request("a", SYSTEM[:length], SHORT, length) for length in (30, 12, 30)]
    with closing(open_engine(folder, 2, keeps_routing=True)) as engine:
        completions = complete(engine, requests)
        requests.append(Request("a", [*SYSTEM, *completions[0].ids, 8, 9], SHORT, 1))
        completions += complete(engine, requests[-1:])
    for request, done in zip(requests, completions, strict=True):
        whole = {"prompt_ids": request.prompt_ids[:1], "completion_ids": request.prompt_ids[1:] + done.ids, "reward": 0}
        assert done.routing.tolist() == oracle.forward(oracle.load(folder), whole)[3].sort().values.tolist()


@pytest.mark.parametrize("attend", [attention.attend, unfused], ids=["cpu", "as on cuda"])
def test_bfloat16_attention_survives_a_large_key_bias(tiny_model, monkeypatch, attend):
    """Qwen2.5's keys reach several hundred, so its scores do too, while only their differences count."""
    monkeypatch.setattr(attention, "attend", attend)
    model = open_model(tiny_model("qwen2")).architecture
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(31, heads, 16, generator=generator).bfloat16() for heads in (4, 2, 2))
    key[..., :2] += 300
    entries, pool, tails = torch.stack([key, value], 1), Pool(model, query), Tails(model, query)
    context, _ = PrefixTree(pool).hold(list(range(20)))
    pool.layers[0][:, :, context.slots] = entries[:20].permute(1, 2, 0, 3)
    tails.reserve(1, 11, 11)
    decode, decoded = attention.DecodeAttention([context], pool, tails, query), []
    for row in range(20, 31):
        decode.aim([row - 20])
        decoded.append(
            decode(0, model.layers[0].mixer.lookback, query[row, None], entries[row, None], None).flatten(1, 2)
        )
    wide = (tensor.double().transpose(0, 1) for tensor in (query, key, value))
    expected = F.scaled_dot_product_attention(*wide, is_causal=True, enable_gqa=True).transpose(0, 1)[20:]
    assert (torch.cat(decoded) - expected).norm() < 0.005 * expected.norm()


def test_float32_logits_are_not_rounded(tiny_model):
    model, hidden = open_model(tiny_model()).architecture, torch.ones(3, 32, dtype=torch.bfloat16)
    decoder = Decoder(model, torch.bfloat16, CPU, float32_logits=True)
    head = torch.randn(model.vocab_size, 32).bfloat16()
    decoder.load([{"model.norm.weight": torch.ones(32), "model.embed_tokens.weight": head}])
    torch.testing.assert_close(decoder.logits(hidden).double(), hidden.double() @ head.double().T, rtol=0, atol=1e-5)


def test_completions_end_at_any_stop_id_and_keep_it(tiny_model, engine_for):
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
    completions = complete(engine_for(tiny_model(), max_sequences))
    assert sum(passes.sizes) == 1 + len(SYSTEM) + 7 + 4 + sum(len(done.ids) - 1 for done in completions)


def test_a_next_turn_computes_only_its_new_tokens_until_a_rest(tiny_model, engine_for, passes):
    engine, requests = engine_for(tiny_model()), [Request("a", SYSTEM, SHORT, seed) for seed in range(3)]
    for _ in range(3):
        pairs = zip(requests, complete(engine, requests), strict=True)
        requests = [replace(request, prompt_ids=request.prompt_ids + done.ids + [8, 9]) for request, done in pairs]
    assert passes.sizes[::6] == [len(SYSTEM), 3 * 3, 3 * 3]  # the last sampled token, and two more
    assert_sampled_from({3: oracle.load(tiny_model())}, requests, complete(engine, requests))
    engine.loop.run(rest(engine))
    complete(engine, requests[:1])
    assert passes.sizes[-6] == len(requests[0].prompt_ids)


async def rest(engine):
    engine.rest()


def test_the_oldest_finished_sequences_are_evicted(tiny_model, engine_for, passes):
    engine = engine_for(tiny_model(), 2)
    requests = [Request("a", [first, *SYSTEM], SHORT, 0) for first in range(20)]
    complete(engine, requests)
    assert engine._batch._pool.layers[0].shape[2] <= 1.25 * (4 * 31 + 2 * 6)  # as the memory plan counts
    for request, prefilled in [(requests[-2], []), (requests[-3], [31])]:
        passes.sizes.clear()
        complete(engine, [request])
        assert passes.sizes == prefilled + [1] * 5


def test_a_waiting_request_joins_when_one_leaves(tiny_model, engine_for, passes):
    requests = [Request("a", [n] * 5, replace(SHORT, max_new_tokens=n), n) for n in (8, 2, 3)]
    completions = complete(engine_for(tiny_model(), 2), requests)
    assert passes.sizes == [10, 2, 1, 5, 2, 2, 1, 1, 1]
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
    assert passes.sizes == [len(SYSTEM), 1, 1, 1, 2, 2, 1, 1, 1]


def test_bits_depend_on_neither_timing_nor_what_came_before_a_rest(tiny_model, engine_for, passes):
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


def test_cancelled_requests_free_their_rows(tiny_model, engine_for, passes):
    engine, kept = engine_for(tiny_model(), 2), [Request("a", SYSTEM, SHORT, seed) for seed in range(2)]
    reached, go_on = passes.hold(2)
    endless = start(engine, [Request("a", [first, 6], ENDLESS, 0) for first in range(3)])  # the third waits
    assert reached.wait(PATIENCE)
    waiting = start(engine, kept)
    endless.cancel()
    settle(engine)
    go_on.set()
    assert_sampled_from({3: oracle.load(tiny_model())}, kept, waiting.result(PATIENCE))
    assert passes.sizes == [4, 2, 2, len(SYSTEM), *[2] * 5]
    assert list(engine._batch._prefixes._root.children) == SYSTEM[:1]


def test_weights_change_under_running_requests(tiny_model, engine_for, passes):
    folders = {3: tiny_model(), 4: tiny_model(seed=1)}
    engine, requests = engine_for(folders[3], 2), [Request("a", SYSTEM, SHORT, seed) for seed in range(4)]
    reached, go_on = passes.hold(2)
    running = start(engine, requests[:3])
    assert reached.wait(PATIENCE)
    ask = engine.loop.start

    def ask_and_go_on(work):  # so the pause is asked for during the third token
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
        assert len(passes.sizes) == 3
    completions = running.result(PATIENCE) + late.result(PATIENCE)
    assert [done.versions for done in completions] == [[3, 3, 3, 4, 4, 4]] * 2 + [[4] * 6] * 2
    assert_sampled_from({version: oracle.load(folder) for version, folder in folders.items()}, requests, completions)
    assert passes.sizes[3] <= len(SYSTEM) + 2 * 3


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


def byte_fallback_tokenizer():
    """As Llama 2's, it strips a leading space, and garbles a whole run of bytes if one character is broken."""
    vocabulary = ["<s>", "</s>", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, byte_fallback_tokenizer])
@pytest.mark.parametrize("stop", ["b", " ab", "答案：", "🙂🙂", "</s>", "é<s>\n"])
def test_stop_texts_are_found_in_a_short_window(make_tokenizer, stop):
    tokenizer, lengths = make_tokenizer(), []
    ids = tokenizer.encode("a 答🙂é" * 40 + "答答答" + stop, add_special_tokens=False)
    ids[-1:-1] = [9999] * 30  # beyond the tokenizer, so they have no text
    decode = tokenizer.decode
    tokenizer.decode = lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options)
    finder = StopTexts(tokenizer, [stop])
    assert [finder.completed_by(token) for token in ids] == [False] * (len(ids) - 1) + [True]
    assert max(lengths) <= 4 * (len(stop) + 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0.0, 0.25, 0.15]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3, 0]),
        ({"top_p": 0.8}, [0, 0.5 / 0.9, 0, 0.25 / 0.9, 0.15 / 0.9]),
        ({"temperature": 0.0}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_follow_the_distribution(settings, expected):
    logits = torch.tensor([0.1, 0.5, 0.0, 0.25, 0.15]).log().expand(1000, 5)
    uniforms = torch.arange(1000, dtype=torch.float64) / 1000
    tokens, logprobs = sample_tokens(logits, uniforms, replace(Sampling(1, 1.0, frozenset()), **settings))
    assert [Counter(tokens.tolist())[token] / 1000 for token in range(5)] == pytest.approx(expected, abs=2e-3)
    assert torch.allclose(logprobs, logits[0, tokens])


def test_sampled_logprobs_are_at_the_sampling_temperature():
    _, logprobs = sample_tokens(torch.tensor([[2.0, 0.0]]), torch.zeros(1).double(), Sampling(1, 0.5, frozenset()))
    assert logprobs.item() == pytest.approx(-0.0181, abs=1e-4)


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


def test_new_weights_replace_the_packed_ones_and_the_cached_keys(tiny_model, engine_for):
    first, second = tiny_model("llama"), tiny_model("llama", seed=1)
    engine = engine_for(first)
    before = complete(engine)
    engine.load_weights(buckets_of(second), version=3)
    assert complete(engine) == complete(engine_for(second)) != before


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_sampling_inverts_the_float64_distribution(vocabulary):
    torch.manual_seed(vocabulary)
    logits, uniforms = 4 * torch.randn(vocabulary), torch.rand(4000, dtype=torch.float64)
    logits[::3], uniforms[:2] = -torch.inf, torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    tokens, logprobs = sample_tokens(logits.expand(4000, -1), uniforms, replace(SAMPLING, temperature=1.0))
    probabilities = logits.double().softmax(0)
    ends = probabilities.cumsum(0)[tokens]
    assert ((ends - probabilities[tokens] - 1e-6 <= uniforms) & (uniforms <= ends + 1e-6)).all()
    assert logprobs.isfinite().all()
