"""The files under `output_dir`. We delete or overwrite only our own, and only the first rank does."""

import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args

from megatron_grpo.checkpoint import durable
from megatron_grpo.checkpoint.manifest import MANIFEST, folder_name, measure, newest_first, readable_checkpoints
from megatron_grpo.errors import InputError
from megatron_grpo.migrations import date_without_ledger, is_config_of_a_run
from megatron_grpo.outputs.ledger import LEDGER, Ledger, Superseded
from megatron_grpo.outputs.logs import EVALUATIONS, METRICS, append_record, read_records, split_after

logger = logging.getLogger(__name__)

State = Literal["running", "stopped", "finished"]

_LOGS = (METRICS, EVALUATIONS)
_CONFIG = "config.yaml"
_SPARE_CONFIG = "config.resolved.yaml"  # where config.yaml is the user's
_ROLLOUTS = r"step-(\d{6,})\.jsonl"
# The files that a run writes for a step: a glob of their folders, and their name, whose group is the step.
_STEP_FILES = {"rollouts": _ROLLOUTS, "evaluations/*": _ROLLOUTS, "profiles": r"step-(\d{6,})-rank-\d+\.json\.gz"}
_WRITTEN_FIELDS = {"group", "prompt_ids", "completion_ids", "reward"}
_EXPORT = r"step-(\d{6,})"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.adapter = path / "model", path / "adapter"
        self.checkpoints = path / "checkpoints"
        self.images = path / "rollouts" / "images"  # also those of evaluations
        self.stop_file = path / "STOP"
        self._status = path / "run.json"

    def read_status(self) -> dict[str, Any]:
        """Read `run.json`, which a new run lacks. A folder in which another program's files are at risk is refused."""
        status = _parse_status(self._status) if os.path.lexists(self._status) else {}
        if status.get("state") == "finished" or newest_first(self.checkpoints):  # a copy may have left run.json behind
            return status
        if not status:
            names = [*_LOGS, "rollouts", "model", *(durable.partial(path).name for path in (self.model, self.adapter))]
            if not _is_empty_file(self.stop_file):
                names.append(self.stop_file.name)
            names += [str(path.relative_to(self.path)) for _, path in self._step_files()]
        else:
            names = [] if Ledger.read(self.path) else ["model"]
        if taken := [name for name in names if os.path.lexists(self.path / name)]:
            raise InputError(f"{self.path} is not a run's folder, yet it holds {taken[0]}; choose another output_dir")
        return status

    def require_untouched(self, key: str, paths: Iterable[Path]) -> None:
        """Refuse an input that the run would append to, replace or move, under whatever name it is reached."""
        names = (*_LOGS, self._status.name, self.stop_file.name, LEDGER)
        own_files = [self.path / name for name in names if (self.path / name).exists()]
        exported_steps = self.read_ledger().exports if self.exports() else set()
        exports = map(self.export_folder, exported_steps)
        own_folders = [path.resolve() for path in (durable.partial(self.model), *exports)]
        step_names = {folder.resolve(): name for folder, name in self._step_folders().items()}
        for path in filter(os.path.exists, paths):
            real = path.resolve()
            is_of_a_step = real.parent in step_names and re.fullmatch(step_names[real.parent], real.name)
            if is_of_a_step or any(map(real.is_relative_to, own_folders)) or any(map(real.samefile, own_files)):
                raise InputError(
                    f"{key}: {path} is one of the files that the run in {self.path} writes; "
                    "move it elsewhere, or choose another output_dir"
                )

    def require_free(self, will_write: Callable[[int], Iterable[Path]]) -> None:
        """Refuse a user's file that is among those which the run `will_write` for its step."""
        for step, path in self._step_files():
            if path in will_write(step) and not _is_as_we_write(path, step):
                raise InputError(f"{path} is not this run's, and the run would write there; move it away")

    def make_way(self, path: Path) -> None:
        """Move aside what lies where a step writes. Ours were moved at the start, so someone else has made this."""
        if os.path.lexists(path):
            superseded = Superseded(self.path)
            superseded.move(path, str(path.relative_to(self.path)))
            logger.warning("%s was in the way, and is now in %s", path, superseded.path)

    def read_ledger(self) -> Ledger:
        """The run's ledger. If it has none, as when only a checkpoint was copied, one is made from the other files."""
        status = self.read_status()
        newest = next(readable_checkpoints(self.checkpoints), None)
        if not status and not newest:
            return Ledger()  # `rm output_dir/*` leaves a hidden file behind
        ledger = Ledger.read(self.path)
        if ledger is None:
            ledger = Ledger(model_is_listed=not self.model.exists())
            if newest:
                ledger.began = date_without_ledger(newest[0] / MANIFEST)
            if status and is_config_of_a_run(self.path / _CONFIG):
                ledger.files.add((_CONFIG, *measure(self.path / _CONFIG)))
        if status.get("state") == "finished":
            ledger.model_step = status["step"]
        if newest and newest[1].began:
            ledger.began = newest[1].began
        return ledger

    def write_status(self, state: State, step: int, **details: Any) -> None:
        text = json.dumps({"state": state, "step": step, **details}, indent=1)
        durable.write_bytes(self._status, [text.encode(), b"\n"])

    def begin(self, step: int, config_text: str, sets: Iterable[str], ledger: Ledger, superseded: Superseded) -> None:
        """Go on from `step`, with these evaluation sets. What an earlier attempt logged beyond it is superseded."""
        sets = {*sets, *(str(result["set"]) for result in self.read_evaluations())}
        text = config_text.encode()
        config = self._place_for_config(text, ledger)
        ledger.files.add((config.name, len(text), zlib.crc32(text)))
        ledger.write(self.path)
        self.write_status("running", step)
        durable.remove(durable.partial(self.model))
        self._cut_logs(step, superseded)
        self._cut_step_files(step, sets, superseded)
        self._cut_exports(step, ledger, superseded)
        if not _holds(config, text):
            if os.path.lexists(config):
                superseded.move(config, config.name)
            durable.write_bytes(config, [text])

    def clear_stop_file(self) -> None:
        if _is_empty_file(self.stop_file):
            self.stop_file.unlink()
        elif os.path.lexists(self.stop_file):  # someone wrote into it, and here it would stop the next launch too
            Superseded(self.path).move(self.stop_file, self.stop_file.name)

    def has_evaluation(self, step: int) -> bool:
        return any(result["step"] == step for result in self.read_evaluations())

    def read_evaluations(self) -> list[dict[str, Any]]:
        return [result for result in read_records(self.path / EVALUATIONS) if "set" in result]

    def rollouts_file(self, step: int) -> Path:
        return self.path / "rollouts" / f"step-{step:06d}.jsonl"

    def evaluation_file(self, set_name: str, step: int) -> Path:
        return self.path / "evaluations" / _as_file_name(set_name) / f"step-{step:06d}.jsonl"

    def profile_file(self, step: int, rank: int) -> Path:
        return self.path / "profiles" / f"step-{step:06d}-rank-{rank}.json.gz"

    def export_folder(self, step: int) -> Path:
        return self.path / "exports" / folder_name(step)

    def exports(self) -> dict[int, Path]:
        """The folders in `exports/` by their step, whoever wrote them."""
        return dict(_numbered(self.path / "exports", _EXPORT))

    def append(self, log: Literal["metrics.jsonl", "eval.jsonl"], record: Mapping[str, Any]) -> None:
        append_record(self.path / log, record)

    def _place_for_config(self, text: bytes, ledger: Ledger) -> Path:
        config, spare = self.path / _CONFIG, self.path / _SPARE_CONFIG
        is_free = not os.path.lexists(config) or ledger.lists(self.path, _CONFIG) or _holds(config, text)
        # Once a run has written its config under the spare name it keeps to that, so that no stale copy is left.
        if is_free and not ledger.lists(self.path, _SPARE_CONFIG):
            return config
        logger.warning("%s is left as it is; the run's resolved config is %s", config, spare)
        return spare

    def _cut_logs(self, step: int, superseded: Superseded) -> None:
        for name in _LOGS:
            kept, rest = split_after(self.path / name, step)
            if rest:
                superseded.write(name, rest)
                durable.write_bytes((self.path / name).resolve(), kept)  # a symbolic link stays a link
                logger.info("going back to step %d; the rest of %s is now in %s", step, name, superseded.path)

    def _step_folders(self) -> dict[Path, str]:
        """Each folder of steps' files, with the pattern of the names that the run writes in it."""
        return {path: name for glob, name in _STEP_FILES.items() for path in self.path.glob(glob) if path.is_dir()}

    def _step_files(self) -> list[tuple[int, Path]]:
        return [each for folder, name in self._step_folders().items() for each in _numbered(folder, name)]

    def _cut_step_files(self, step: int, sets: Iterable[str], superseded: Superseded) -> None:
        """Move later steps' files aside, if they are in the run's own folders and look as it writes them."""
        (self.path / "rollouts").mkdir(exist_ok=True)
        own_folders = {self.path / "rollouts", self.path / "profiles"}
        own_folders |= {self.evaluation_file(name, 0).parent for name in sets}
        for folder, name in self._step_folders().items():
            if folder in own_folders:
                durable.clear_leftovers(folder, rf"{name}(\.\d+)?")
        # An evaluation that is not logged is made again: the one before training, or one that a kill cut short.
        is_evaluated, moved = self.has_evaluation(step), 0
        for number, path in self._step_files():
            name = str(path.relative_to(self.path))
            is_later = number > step or (number == step and name.startswith("evaluations/") and not is_evaluated)
            if is_later and path.parent in own_folders and _is_as_we_write(path, number):
                superseded.move(path, name.removeprefix("rollouts/"))
                moved += 1
        if moved:
            logger.info("%d file(s) of steps that are made again are now in %s", moved, superseded.path)

    def _cut_exports(self, step: int, ledger: Ledger, superseded: Superseded) -> None:
        """Move the run's own later exports aside. `export` may have been given such a name too."""
        if (self.path / "exports").is_dir():
            durable.clear_leftovers(self.path / "exports", _EXPORT)
        later = {number for number in ledger.exports if number > step}
        for number, path in self.exports().items():
            if number in later:
                superseded.move(path, str(path.relative_to(self.path)))
        if later:
            ledger.exports -= later
            ledger.write(self.path)


def _numbered(folder: Path, name: str) -> Iterator[tuple[int, Path]]:
    for path in sorted(folder.glob("step-*")):
        if match := re.fullmatch(name, path.name):
            yield int(match[1]), path


def _is_as_we_write(path: Path, step: int) -> bool:
    """Whether a file begins as ours do: as a compressed trace, or with a line of that step and a run's fields."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        if path.suffix == ".gz":
            return file.read(2) == b"\x1f\x8b"
        try:
            line = json.loads(file.readline())
            return bool(line["step"] == step and line.keys() >= _WRITTEN_FIELDS)
        except (ValueError, KeyError, TypeError):
            return False


def _as_file_name(name: str) -> str:
    """A name that has to be changed gets a checksum, so that two sets never share a folder."""
    safe = re.sub(r"^\W|[^\w.-]", "_", name)[:60]
    return name if name and safe == name else f"{safe}-{zlib.crc32(name.encode(errors='backslashreplace')):08x}"


def _parse_status(path: Path) -> dict[str, Any]:
    try:
        status = dict(json.loads(path.read_bytes()))
        if status["state"] not in get_args(State) or status.keys() - {"state", "step", "reason", "identity"}:
            raise ValueError("not a run's fields")
        status["step"] = int(status["step"])
        if status["state"] == "finished":
            status["identity"] = dict(status["identity"])
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"{path} is damaged or another program's ({error!r}); remove it to resume from a checkpoint, "
            "or choose another output_dir"
        ) from error
    return status


def _holds(path: Path, text: bytes) -> bool:
    return path.is_file() and path.read_bytes() == text


def _is_empty_file(path: Path) -> bool:
    return path.is_file() and not path.stat().st_size
