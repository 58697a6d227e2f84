"""Where a rank is, and which of a hung job's ranks keeps the others waiting."""

import json
import os
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch

_DISTRIBUTED_CODE = (f"torch{os.sep}distributed", "p2p_communication", f"pipeline_parallel{os.sep}schedules")


class Whereabouts(NamedTuple):
    phase: str
    file: str
    line: int
    awaits_peers: bool  # it has entered an exchange that has not completed

    @classmethod
    def of(cls, phase: str, frame: FrameType) -> "Whereabouts":
        return cls(phase, frame.f_code.co_filename, frame.f_lineno, _has_unfinished_exchange())


def blame(ranks: Mapping[int, Whereabouts]) -> str:
    """Name the rank that the others wait for. On CUDA, a rank waits not in an exchange but where it next reads.

    So the line alone tells only for what blocks on the host: gloo's messages, and the making of a group.
    """
    outside = [rank for rank, at in ranks.items() if not is_distributed_code(at.file)]
    stuck = [rank for rank in outside if not ranks[rank].awaits_peers]
    rank = (stuck or outside or list(ranks))[0]
    where = f"in {ranks[rank].phase}, at {ranks[rank].file}:{ranks[rank].line}"
    if not stuck:
        return f"every rank waits for another or for its device; rank {rank} is {where}"
    more = f"; ranks that wait for no other: {', '.join(map(str, stuck))}" if len(stuck) > 1 else ""
    return f"rank {rank} is stuck {where}{more}"


def is_distributed_code(filename: str) -> bool:
    return any(part in filename for part in _DISTRIBUTED_CODE)


def _has_unfinished_exchange() -> bool:
    """Torch records exchanges on the host, so asking does not wait for the device."""
    # Gloo's threads may report out of order, which leaves its counters wrong. So there we read each exchange's entry.
    gloo = _flight_record("_dump_fr_trace_json", entries=True).get("entries", ())
    nccl = _flight_record("_dump_nccl_trace_json", entries=False).get("pg_status", {}).values()
    return any(not entry["retired"] for entry in gloo) or any(
        int(group["last_enqueued_collective"]) > int(group["last_completed_collective"]) for group in nccl
    )


def _flight_record(name: str, entries: bool) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, name, None)
    return json.loads(dump(includeCollectives=entries, onlyActive=False)) if dump else {}
