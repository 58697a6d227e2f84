"""Run `verify` on several cases in one launch."""

import contextlib
import io
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import yaml

from megatron_grpo import records
from megatron_grpo.backend import site
from megatron_grpo.backend.forest import Forest, SegmentedForest
from megatron_grpo.backend.held import HeldPrefix
from megatron_grpo.batching.routing import RoutingTape
from megatron_grpo.cli.main import main
from megatron_grpo.engines.embedded import cache, decoder, draft
from megatron_grpo.models.layers import LatentAttention, Router, experts
from megatron_grpo.models.vision.description import Vision
from megatron_grpo.models.vision.placing import PlacedFeatures
from megatron_grpo.models.vision.tower import Tower
from megatron_grpo.parallel.world import join_world
from tests.support.recorded import merged

RankSite, attend, forest_of, head_of = site.RankSite, site.RankSite.attend, SegmentedForest.of, LatentAttention._head
root_exits = Forest.root_exits.func


def verify_each(cases):
    results = []
    with join_world():
        for path, fault, flags in cases:
            planted = mock.patch.object(*(FAULTS | IMAGE_FAULTS)[fault][1]) if fault else contextlib.nullcontext()
            with planted, contextlib.redirect_stdout(io.StringIO()) as table:
                results.append((main(["verify", path, *flags]), table.getvalue()))
    return results


def case(tmp_path, folder, sections, fault=None, flags=()):
    base = {
        "output_dir": str(tmp_path / "run"),
        "model": {"path": folder},
        "data": {"train": "generated:addition"},
        "rewards": [{"function": "addition_sentence"}],
    }
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.yaml"
    path.write_text(yaml.safe_dump(merged(base, sections)))
    return str(path), fault, flags


SPLIT = {"parallel": {"tensor": 2, "sequence": True}}


def branches_start_early(parents, *rest):
    return forest_of(np.where(parents == np.arange(len(parents)) - 1, parents, parents // 2), *rest)


def attending(change):
    return RankSite, "attend", lambda self, attention, *rest: attend(self, *change(attention, *rest))


def never_replayed(tape, layer, chosen, tile=None):
    return chosen


GRADIENTS = r"gradients .*MISMATCH"
# The family, what is patched with what, and the line of the table that shows it.
FAULTS = {
    "a window is one token too wide": (
        "mistral",
        attending(lambda attention, *rest: (replace(attention, window=attention.window + 1), *rest)),
        GRADIENTS,
    ),
    "a sink counts twice": ("gpt_oss", attending(lambda *rest: (*rest[:-1], rest[-1] + np.log(2))), GRADIENTS),
    "an expert's activation lacks its shift": (
        "gpt_oss",
        (
            experts,
            "swiglu",
            lambda *rest, real=experts.swiglu: real(*rest[:-1], rest[-1]._replace(shift=0.0)),
        ),
        GRADIENTS,
    ),
    "a centered norm is taken for a plain one": (
        "gemma3_text",
        (
            RankSite,
            "add_norm",
            lambda self, *rest, real=RankSite.add_norm: real(self, *rest[:2], replace(rest[2], centered=False)),
        ),
        GRADIENTS,
    ),
    "latent rope turns the wrong pairs": (
        "deepseek_v3",
        (LatentAttention, "_head", lambda self, *parts: head_of(replace(self, interleaved=False), *parts)),
        GRADIENTS,
    ),
    "a router ignores its groups": (
        "glm4_moe",
        (Router, "_within_best_groups", lambda self, merits: merits),
        r"routing .*MISMATCH",
    ),
    "a router lacks its correction": (
        "glm4_moe",
        (RankSite, "constant", lambda self, name: torch.zeros(())),
        r"routing .*MISMATCH",
    ),
    "a branch takes an earlier state": ("qwen3_5_text", (SegmentedForest, "of", branches_start_early), GRADIENTS),
    "a held prefix has only its last reader's gradient": (
        "llama",
        (HeldPrefix, "add_gradient", lambda self, name, gradient: self._gradients.update({name: gradient})),
        GRADIENTS,
    ),
    "a row that leaves a held prefix early takes its last state": (
        "qwen3_5_text",
        (Forest, "root_exits", property(lambda self: (exits := root_exits(self)).masked_fill(exits > 0, exits.max()))),
        GRADIENTS,
    ),
    "the engine keeps a wrong state for the next turn": (
        "qwen3_5_text",
        (cache.Cache, "states_of", lambda self, lane, real=cache.Cache.states_of: real(self, 1)),
        r"engine log-probs .*MISMATCH",
    ),
    "the trainer's routing is not replayed": (
        "qwen3_moe",
        (RoutingTape, "replay_or_record", never_replayed),
        r"router replay .*MISMATCH +trainer",
    ),
    "the sampler's routing is not replayed": (
        "qwen3_moe",
        (RoutingTape, "replay_or_record", never_replayed),
        r"router replay .*MISMATCH +sampler",
    ),
    "the sampler's routing is of the wrong layers": (
        "qwen3_moe",
        (decoder, "as_routing", lambda chosen, real=decoder.as_routing: real(chosen[::-1])),
        r"engine routing .*MISMATCH",
    ),
}


IMAGE_FAULTS = {
    "rows merge on ids alone": (
        "idefics3",
        (records, "token_keys", lambda ids, *_: np.array(ids, np.int64)),
        "gradients",
    ),
    "images attend one way": ("gemma3", (Vision, "is_two_way", lambda *_: False), "gradients"),
    "no features after layers": ("qwen3_vl", (PlacedFeatures, "after_layer", lambda _, at, x: x), "gradients"),
    "decoding counts an image's tokens": (
        "qwen2_5_vl",
        (draft, "rope_positions", lambda length, _: np.arange(length)[:, None]),
        "engine log-probs",
    ),
    "features outlive the weights": ("idefics3", (Tower, "forget", lambda _: None), "log-prob gap"),
}
