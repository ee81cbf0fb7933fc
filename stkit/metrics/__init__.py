"""Scores on arrays."""

from stkit.metrics.alignment import accuracy_ceiling, neighbour_agreement, plan_accuracy

__all__ = ["accuracy_ceiling", "neighbour_agreement", "plan_accuracy"]
