"""Simulated slices with known truth."""

from stkit.datasets._replicate import replicate
from stkit.datasets._tissue import layered_tissue

__all__ = ["layered_tissue", "replicate"]
