"""Runs the check, as `python evals/coding_agents`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from coding_agents.command import main

sys.exit(main())
