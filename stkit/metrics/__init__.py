"""Scores on arrays."""

from stkit.metrics.alignment import accuracy_ceiling, neighbour_agreement, plan_accuracy
from stkit.metrics.coherence import spatial_coherence

__all__ = ["accuracy_ceiling", "neighbour_agreement", "plan_accuracy", "spatial_coherence"]
