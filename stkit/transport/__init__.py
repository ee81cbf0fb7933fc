"""Optimal transport and registration on plain arrays."""
