"""What the end-to-end tests share. Modules that need PyTorch are imported by their own names."""

from .paths import ROOT, TOOLS, binary
from .server import Server, run

__all__ = ["ROOT", "TOOLS", "Server", "binary", "run"]
