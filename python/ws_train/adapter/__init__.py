"""Fits a workspace adapter with the base model frozen: the method of the embedded trainer, on any device."""
