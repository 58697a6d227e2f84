"""A torch profiler trace of one step on one rank."""

import gzip
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from megatron_grpo.checkpoint import durable
from megatron_grpo.parallel.ranks import Ranks

logger = logging.getLogger(__name__)


@contextmanager
def tracing(path: Path, ranks: Ranks) -> Iterator[None]:
    activities = (
        [ProfilerActivity.CPU, ProfilerActivity.CUDA] if ranks.device.type == "cuda" else [ProfilerActivity.CPU]
    )
    with profile(activities=activities) as profiler:
        yield
    with ranks.monitor.phase("profile"), durable.building(path, durable.partial(path)) as drafts:
        drafts.mkdir(parents=True)
        # Torch would compress it too, but by way of the temporary folder, which is small on many clusters.
        profiler.export_chrome_trace(str(plain := drafts / "trace.json"))
        with plain.open("rb") as trace, gzip.open(drafts / path.name, "wb", compresslevel=1) as compressed:
            shutil.copyfileobj(trace, compressed)
        (drafts / path.name).replace(path)
    if ranks.is_first:
        logger.info("wrote the trace %s", path)
