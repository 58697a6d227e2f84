from tests.runs.conftest import live, prompts

__all__ = ["live", "prompts"]
