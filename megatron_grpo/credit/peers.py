"""Which of a group's episodes are compared with each other: those of one role."""

from collections import defaultdict
from collections.abc import Sequence

from megatron_grpo.config.sections.training import AlgorithmConfig
from megatron_grpo.credit.advantages import has_signal
from megatron_grpo.credit.turns import call_advantages
from megatron_grpo.records import EpisodeHeader


def peers_in(group: Sequence[EpisodeHeader]) -> list[list[int]]:
    """The places of each role's episodes. A role that has no reward is left out, unless none has one."""
    by_role = defaultdict(list)
    for place, episode in enumerate(group):
        by_role[episode.role].append(place)
    scored = [peers for peers in by_role.values() if any(group[place].score.reward is not None for place in peers)]
    return scored or list(by_role.values())[:1]


def teaches(group: Sequence[EpisodeHeader], config: AlgorithmConfig) -> bool:
    """Whether the rewards of any role differ at all, or those of its calls where they count."""
    return any(
        has_signal([episode.score.reward for episode in peers])
        or (config.turn_weight and any(gains.any() for gains in call_advantages(peers, config)))
        for peers in ([group[place] for place in places] for places in peers_in(group))
    )
