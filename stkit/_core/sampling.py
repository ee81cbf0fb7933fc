"""Bounded samples."""

import numpy as np


def sample(n: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """At most `size` of the numbers below `n`, in order."""
    return np.arange(n) if n <= size else np.sort(rng.choice(n, size, replace=False))
