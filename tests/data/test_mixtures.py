"""Weighted sources, and a held-out split with a seed of its own."""

from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_grpo.config import dump_config, load_config, parse_config
from megatron_grpo.config.sections.data import DataConfig
from megatron_grpo.data import check_lengths, load_data
from megatron_grpo.data.sampler import Mixture
from megatron_grpo.errors import InputError
from tests.support.recorded import write_jsonl


@pytest.fixture
def sources(tmp_path):
    sums = write_jsonl(tmp_path / "sums.jsonl", [{"question": f"sum {n}", "answer": n} for n in range(4)])
    poems = write_jsonl(tmp_path / "poems.jsonl", [{"prompt": f"poem {n}"} for n in range(9)])
    return {"sums": {"path": sums, "weight": 3, "prompt_template": "Q: {question}"}, "poems": {"path": poems}}


def drawn(count, seed=0, **settings):
    config = DataConfig(**settings)
    data = load_data(config, seed)
    return [data.draw(number, seed, config) for number in range(count)]


def held_out(seed, **settings):
    return list(load_data(DataConfig(**settings), seed).eval["held_out"].contents())


@given(st.lists(st.sampled_from([1e-9, 0.1, 0.2, 0.3, 1, 2.5, 7, 1e9]), min_size=1, max_size=5))
def test_turns_are_those_of_a_plain_merge_by_time(values):
    weights = dict(zip("abcde", values, strict=False))
    turns = sorted((Fraction(2 * k + 1) / Fraction(str(w)), name, k) for name, w in weights.items() for k in range(25))
    assert list(map(Mixture(weights).turn, range(25))) == [(name, k) for _, name, k in turns[:25]]


def test_a_far_draw_needs_none_of_the_earlier_ones():
    assert Mixture({"a": 0.75, "b": 0.25}).turn(4 * 10**15) == ("a", 3 * 10**15)


def test_each_step_has_the_shares_and_each_source_its_own_epochs(sources):
    prompts = drawn(48, mixture=sources)
    for start in range(0, 48, 4):
        assert Counter(prompt.source for prompt in prompts[start : start + 4]) == {"sums": 3, "poems": 1}
    sums, poems = ([prompt for prompt in prompts if prompt.source == name] for name in sources)
    assert Counter(prompt.content for prompt in sums) == {f"Q: sum {n}": 9 for n in range(4)}
    assert len({prompt.content for prompt in poems[:9]}) == 9
    assert {prompt.columns["answer"] for prompt in poems} == {None}
    assert prompts == drawn(48, mixture=dict(reversed(sources.items())))
    assert prompts != drawn(48, mixture=sources, stage=2)


def test_the_fingerprint_sees_weights_and_each_sources_template(sources):
    def fingerprint(**changes):
        return load_data(DataConfig(mixture=sources | {"sums": sources["sums"] | changes}), 0).fingerprint

    assert fingerprint() == fingerprint(weight=3.0)
    assert len({fingerprint(), fingerprint(weight=2), fingerprint(prompt_template="{question}?")}) == 3


def test_a_source_of_weight_0_is_not_read(sources):
    mixture = sources | {"later": {"path": "missing.jsonl", "weight": 0}}
    assert drawn(8, mixture=mixture) == drawn(8, mixture=sources)


def test_each_source_holds_out_its_own_rows_and_a_set_takes_its_sources_template(sources):
    config = DataConfig(mixture=sources, eval_split=2, eval={"sums": sources["sums"]["path"]})
    data = load_data(config, 0)
    assert [prompt.source for prompt in data.eval["held_out"]] == ["poems", "poems", "sums", "sums"]
    assert (data.eval["sums"][0].content, data.eval["sums"][0].source) == ("Q: sum 0", "sums")
    trained = {data.draw(number, 0, config).content for number in range(40)}
    assert len(trained) == 9
    assert not trained & set(data.eval["held_out"].contents())
    assert held_out(0, mixture={"poems": sources["poems"]}, eval_split=2) == held_out(0, **config.model_dump())[:2]


def test_split_seed_keeps_the_held_out_rows_over_seeds():
    settings = {"train": "generated:addition", "eval_split": 20}
    assert held_out(1, **settings) != held_out(2, **settings)
    assert held_out(1, split_seed=2, **settings) == held_out(3, split_seed=2, **settings) == held_out(2, **settings)


def test_dropped_rows_leave_the_shares_but_may_not_empty_a_source(sources, make_codec):
    codec = make_codec()
    write_jsonl(sources["poems"]["path"], [{"prompt": "a" * 50}, {"prompt": "b"}])
    config = DataConfig(mixture=sources, drop_overlong=True)
    data, _ = check_lengths(load_data(config, 0), codec, config, 20)
    assert Counter(data.draw(number, 0, config).content[0] for number in range(8)) == {"Q": 6, "b": 2}
    with pytest.raises(InputError, match=r"data\.mixture\.sums: no prompt is left"):
        check_lengths(data, codec, config, 5)


def test_paths_start_from_the_file_and_the_dump_loads_again(tmp_path):
    (path := tmp_path / "a.yaml").write_text(
        "extends: quickstart\ndata: {train: null, mixture: {a: {path: a.csv}, b: {path: [b.csv, 'hub:b']}}}"
    )
    config = load_config(path, ["data.mixture.b.weight=0.5"])
    assert config.data.weights == {"a": 1, "b": 0.5}
    assert config.data.mixture["b"].path == (str(tmp_path / "b.csv"), "hub:b")
    path.write_text(dump_config(config))
    assert load_config(path) == config


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": "a.csv", "mixture": {"a": {"path": "a.csv"}}}, "set data.train=null"),
        ({"mixture": {"a": {"path": "a.csv", "weight": 0}}}, "every source of mixture has the weight 0"),
        ({"mixture": {"a": {"path": "a.csv", "weight": -1}}}, "data.mixture.a.weight"),
        ({"mixture": {"a/b": {"path": "a.csv"}}}, "names metrics"),
        ({"mixture": {"a": "a.csv"}}, "such as {path: ...}"),
        ({"mixture": {"a": {"path": "a.csv", "prompt_template": "Solve"}}}, "names no column"),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(InputError) as error:
        parse_config({"output_dir": "a", "model": {"path": "b"}, "rewards": [{"function": "c"}], "data": data})
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("data", "names", "message"),
    [
        ({}, ["sums", "poem"], r"has 'poem', but .* named sums, poems; did you mean poems\?"),
        ({}, ["sums"], "no reward with a weight has 'poems' among its sources"),
        ({"eval": {"aime": "aime.jsonl"}}, ["sums", "poems"], "a weight has 'aime' among its sources"),
        ({"mixture": {}, "train": "rows.jsonl"}, ["sums"], "rewards.0.sources needs a data.mixture"),
    ],
)
def test_a_rewards_sources_must_exist_and_leave_none_unscored(sources, data, names, message):
    config = {"output_dir": "run", "model": {"path": "m"}, "data": {"mixture": sources} | data}
    only_a_metric = {"function": "exact_match", "weight": 0}
    with pytest.raises(InputError, match=message):
        parse_config(config | {"rewards": [{"function": "exact_match", "sources": names}, only_a_metric]})
