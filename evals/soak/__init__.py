"""The soak: ordinary traffic and faults together, against a server that it starts."""
