"""From inputs to an embedding. Only training imports torch, which takes longer than all the rest."""

from dataclasses import dataclass

import numpy as np

from stkit.embedding.inputs import Inputs
from stkit.embedding.settings import Settings


@dataclass(frozen=True)
class Embedding:
    """The encoder's output, its mean loss over each 25 steps, and the steps that it was trained for."""

    z: np.ndarray
    loss: np.ndarray
    steps: int
    device: str


def encode(inputs: Inputs, settings: Settings, rng: np.random.Generator, device: str) -> Embedding:
    """Train the network on `inputs`. One that starts from the inputs and takes no steps just returns them."""
    starts_from_inputs = settings.inputs == "components" and settings.shortcut and not settings.width
    if not settings.steps and starts_from_inputs and device in ("auto", "cpu"):
        return Embedding(inputs.guide, np.zeros(0), 0, "cpu")
    from stkit.embedding import training

    return training.train(inputs, settings, rng, training.choose_device(device))
