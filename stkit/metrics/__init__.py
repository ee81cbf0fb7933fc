"""Scores on arrays."""

from stkit.metrics.alignment import accuracy_ceiling, neighbour_agreement, plan_accuracy
from stkit.metrics.coherence import spatial_coherence
from stkit.metrics.integration import agreement, integration_scores

__all__ = [
    "accuracy_ceiling",
    "agreement",
    "integration_scores",
    "neighbour_agreement",
    "plan_accuracy",
    "spatial_coherence",
]
