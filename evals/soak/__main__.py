"""Runs the soak, as `python evals/soak`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from soak.command import main

sys.exit(main())
