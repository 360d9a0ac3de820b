"""Places in the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES, FIXTURES = ROOT / "examples", ROOT / "tests" / "fixtures"
