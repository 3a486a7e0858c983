"""ruda timed beside PyTorch. Run `python -m benchmarks`; `docs/performance.md` has the method."""

import sys
from pathlib import Path

# The models are the examples' own.
sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
