"""What tests share: references, stand-ins, tiny models, and code as users write it."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
