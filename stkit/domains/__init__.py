"""Spatial domains on arrays."""
