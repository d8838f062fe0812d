"""Trains ws-host's students and adapters on PyTorch. `docs/training.md` describes the methods and the job files."""
