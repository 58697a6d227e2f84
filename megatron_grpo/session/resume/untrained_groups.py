"""A checkpoint's finished, untrained groups: a rollouts file from each leader, whose `group` indexes `untrained`."""

import re
from pathlib import Path

from megatron_grpo.checkpoint.manifest import Manifest
from megatron_grpo.models import Architecture
from megatron_grpo.models.choices import routed_by_sampler
from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Group
from megatron_grpo.rollout.files import format_group, parse_line, to_groups
from megatron_grpo.rollout.source import Position
from megatron_grpo.rollout.stored_images import ImageFolder, image_reader


def write_ahead(folder: Path, step: int, position: Position, ranks: Ranks) -> None:
    if ranks.is_first or position.held:
        path = folder / ("ahead.jsonl" if ranks.is_first else f"ahead-{ranks.place.data}.jsonl")
        images = ImageFolder(folder / "images", path)  # its own, as a checkpoint may be copied alone
        with path.open("wb") as file:
            for index, draw in enumerate(position.untrained):
                file.writelines(format_group(step + 1, index, position.held.get(draw, ()), images=images))


def read_ahead(folder: Path, manifest: Manifest, ranks: Ranks, model: Architecture) -> Position:
    """The leaders share the files out, as any of them may hold any group. Collective."""
    names = sorted(name for name in manifest.files if re.fullmatch(r"ahead(-\d+)?\.jsonl", name))
    groups: dict[int, Group] = {}
    routed = routed_by_sampler(model, manifest.config["algorithm"]["router_replay"])
    if ranks.is_leader:
        for name in names[ranks.place.data :: ranks.layout.data]:
            read = image_reader(path := folder / name)
            with path.open("rb") as lines:
                groups |= to_groups((parse_line(line, str(path)).with_images(read) for line in lines), routed)
    held = {manifest.untrained[index]: group for index, group in groups.items()}
    return Position(manifest.next_draw, manifest.untrained, held, manifest.first_draw)
