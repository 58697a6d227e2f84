"""One self-contained HTML page about one or more runs. It has no scripts and fetches nothing."""

from megatron_grpo.report.page import render_report

__all__ = ["render_report"]
