from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from megatron_grpo.engines.base import EngineContext
from megatron_grpo.engines.embedded import EmbeddedEngine
from megatron_grpo.engines.embedded.cache import Cache
from megatron_grpo.engines.embedded.decoder import Decoder
from megatron_grpo.engines.embedded.sampling import sample_tokens
from megatron_grpo.errors import RunError
from megatron_grpo.models import open_model
from megatron_grpo.records import Completion, Request, Sampling
from megatron_grpo.rollout.generation import check_completions
from megatron_grpo.sync.folder import read_buckets
from tests import oracle

CPU = torch.device("cpu")
REQUESTS = [
    Request("a", [5], (1, 2, 3)),
    Request("b", list(range(10, 47)), (4, 5, 6, 7, 8)),
    Request("c", [9, 260, 8, 7], (9, 2**62 + 9)),
]
SAMPLING = Sampling(max_new_tokens=70, temperature=0.7, stop_ids=frozenset({2, 7, 40, 99}))


def buckets_of(folder):
    return list(read_buckets(open_model(folder), torch.float32, CPU, bucket_bytes=1))


def engine_for(folder, max_sequences=64):
    source = open_model(folder)
    context = EngineContext(source.folder, source.architecture.shapes(), torch.float32, CPU, 200)
    engine = EmbeddedEngine(source.architecture, context, max_sequences)
    engine.load_weights(buckets_of(folder), version=3)
    return engine


def assert_logprobs_match_transformers(folder, sampling=SAMPLING):
    model = oracle.load(folder)
    for request, completions in zip(REQUESTS, engine_for(folder).generate(REQUESTS, sampling), strict=True):
        assert len(completions) == len(request.seeds)
        for completion in completions:
            record = {"prompt_ids": request.prompt_ids, "completion_ids": completion.ids, "reward": 0}
            assert completion.logprobs == pytest.approx(oracle.forward(model, record, 0.7)[0].tolist(), abs=3e-5)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {}),  # fault 19: hidden 32, 4 heads, 2 KV heads, head_dim 16, QKV bias
        ("qwen3", {}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
)
def test_logprobs_match_transformers(tiny_model, family, overrides):
    assert_logprobs_match_transformers(tiny_model(family, **overrides))


def test_bfloat16_attention_survives_a_large_key_bias(tiny_model):
    """Qwen2.5's keys reach several hundred, so its scores do too, while only their differences count."""
    model = open_model(tiny_model("qwen2")).architecture
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(31, heads, 16, generator=generator).bfloat16() for heads in (4, 2, 2))
    key[..., :2] += 300
    cache = Cache(model, [20], [1], like=query)
    cache.prefill(range(1), 0, query[:20], key[:20], value[:20])
    decoded = []
    for row in range(20, 31):
        cache.advance()
        decoded.append(cache.decode(0, query[row, None], key[row, None], value[row, None]))
    wide = (tensor.double().transpose(0, 1) for tensor in (query, key, value))
    expected = F.scaled_dot_product_attention(*wide, is_causal=True, enable_gqa=True).transpose(0, 1)[20:]
    assert (torch.cat(decoded) - expected).norm() < 0.005 * expected.norm()


def test_float32_logits_are_not_rounded(tiny_model):
    model, hidden = open_model(tiny_model()).architecture, torch.ones(3, 32, dtype=torch.bfloat16)
    decoder = Decoder(model, torch.bfloat16, CPU, float32_logits=True)
    decoder.tensors["model.norm.weight"].fill_(1)
    head = decoder.tensors[model.head_name].normal_()
    torch.testing.assert_close(decoder.logits(hidden).double(), hidden.double() @ head.double().T, rtol=0, atol=1e-5)


def test_completions_end_at_any_stop_id_and_keep_it(tiny_model):
    """Fault 23."""
    completions = [done for group in engine_for(tiny_model()).generate(REQUESTS, SAMPLING) for done in group]
    assert {done.finish_reason for done in completions} == {"stop", "length"}
    for done in completions:
        assert not SAMPLING.stop_ids & set(done.ids[:-1])
        assert done.ids[-1] in SAMPLING.stop_ids if done.finish_reason == "stop" else len(done.ids) == 70
        assert done.weight_version == 3


def test_a_stop_id_in_the_last_place_is_not_a_truncation(tiny_model):
    engine = engine_for(tiny_model())
    stopped = next(done for done in engine.generate(REQUESTS, SAMPLING)[1] if done.finish_reason == "stop")
    again = engine.generate(REQUESTS, replace(SAMPLING, max_new_tokens=len(stopped.ids)))[1]
    assert (stopped.ids, "stop") in [(done.ids, done.finish_reason) for done in again]


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(tiny_model):
    def ids(requests, max_sequences):
        return [
            [done.ids for done in group]
            for group in engine_for(tiny_model(), max_sequences).generate(requests, SAMPLING)
        ]

    together = ids(REQUESTS, 64)
    assert together == ids(REQUESTS, 1) == ids(REQUESTS, 4) == ids(REQUESTS[::-1], 64)[::-1]
    assert len({tuple(sample) for group in together for sample in group}) == 10


def test_each_prompt_is_prefilled_once_and_finished_rows_are_dropped(tiny_model, monkeypatch):
    fed, forward = [], Decoder.hidden_states
    monkeypatch.setattr(
        Decoder, "hidden_states", lambda self, tokens, *a: fed.append(len(tokens)) or forward(self, tokens, *a)
    )
    groups = engine_for(tiny_model()).generate(REQUESTS, SAMPLING)
    assert fed[0] == sum(len(request.prompt_ids) for request in REQUESTS)
    assert sum(fed[1:]) == sum(len(done.ids) - 1 for group in groups for done in group)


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


def test_temperature():
    """Fault 26: logits [2, 0] at 0.5."""
    _, logprobs = sample_tokens(torch.tensor([[2.0, 0.0]]), torch.zeros(1).double(), Sampling(1, 0.5, frozenset()))
    assert logprobs.item() == pytest.approx(-0.0181, abs=1e-4)


def test_a_sync_replaces_everything_and_a_missing_tensor_is_named(tiny_model):
    """Fault 31."""
    engine, buckets = engine_for(tiny_model("qwen2")), buckets_of(tiny_model("qwen2"))
    before = engine.generate(REQUESTS, SAMPLING)
    for tensor in engine._decoder.tensors.values():
        tensor.fill_(torch.nan)
    engine.load_weights(buckets, version=3)
    assert engine.generate(REQUESTS, SAMPLING) == before
    name = "model.layers.1.self_attn.k_proj.weight"
    with pytest.raises(RunError, match=f"ended without {name}"):
        engine.load_weights([bucket for bucket in buckets if name not in bucket.shapes], version=4)
    with pytest.raises(RunError, match="no complete set of weights"):
        engine.generate(REQUESTS, SAMPLING)
    with pytest.raises(RunError, match="twice"):
        engine.load_weights(buckets + buckets[:1], version=4)


@pytest.mark.parametrize("value", [None, float("nan"), float("-inf")])
def test_a_broken_logprob_names_its_sample(value):
    """Fault 14."""
    completions = [Completion([4, 5], [-1.0, logprob], "length", 0) for logprob in (-1.0, value)]
    with pytest.raises(RunError, match="token 1 of sample 1 of c"):
        check_completions(REQUESTS[2], completions)


def test_new_weights_replace_the_packed_ones(tiny_model):
    first, second = tiny_model("llama"), tiny_model("llama", seed=1)
    engine = engine_for(first)
    before = engine.generate(REQUESTS, SAMPLING)
    engine.load_weights(buckets_of(second), version=3)
    assert engine.generate(REQUESTS, SAMPLING) == engine_for(second).generate(REQUESTS, SAMPLING) != before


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
