"""Save an evaluation's completions, as a rollouts file for each set and step."""

from collections.abc import Iterator
from contextlib import contextmanager

from megatron_grpo.parallel.ranks import Ranks
from megatron_grpo.records import Group
from megatron_grpo.rollout.evaluation import SaveGroup
from megatron_grpo.rollout.files import format_group
from megatron_grpo.session.folder import RunFolder
from megatron_grpo.session.joined_file import JoinedFile


@contextmanager
def saving_completions(
    folder: RunFolder, ranks: Ranks, most_groups: int | None, step: int, name: str
) -> Iterator[SaveGroup]:
    """Collective. A group goes to the disk as soon as it is scored, as a whole set may not fit in memory."""

    def save(number: int, group: Group) -> None:
        if most_groups is None or number < most_groups:
            file.add(number, format_group(step, number, group))

    with JoinedFile(folder, folder.evaluation_file(name, step), ranks) as file:
        yield save
        if most_groups != 0:
            file.publish()
