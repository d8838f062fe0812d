"""Distils a teacher into its TPA/KDA student."""
