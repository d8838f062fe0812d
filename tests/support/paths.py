"""Where the repository, the development tools and the binary are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ws-host-dev"


def required(path: Path) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing; `make test` creates it")
    return path


def binary() -> Path:
    """The `ws-host` under test: $WS_HOST_BIN, or the one that `make build` leaves."""
    target = Path(os.environ.get("CARGO_TARGET_DIR") or TOOLS / "target")
    return required(Path(os.environ.get("WS_HOST_BIN") or target / "release" / "ws-host").absolute())
