"""Everything that shapes an embedding, and the two presets."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from stkit.errors import InputError

STEPS = 150  # of the default network, where it is trained
_OF_INPUTS = {"n_genes", "n_components", "neighbours", "use_alignment"}
_WHOLE = int | np.integer
_REAL = float | np.floating
_CHOICES = {"inputs": ("components", "genes"), "communities": ("spatial", "expression", "embedding", "none")}


@dataclass(frozen=True)
class Settings:
    """Options of `stkit.tl.embed`, which docs/embedding.md describes one by one."""

    inputs: str = "components"  # or "genes"
    n_genes: int = 1500
    n_components: int = 32
    neighbours: int | None = None  # None chooses for each slice
    edge_weight: float = 0.1
    width: int | None = None  # None keeps the number of inputs
    shortcut: bool = True
    hidden: int = 64
    head: int = 64
    communities: str = "spatial"  # or "expression", "embedding" (the first stage), "none"
    first_stage_steps: int = 500
    mask_rates: tuple[float, float] = (0.1, 0.2)
    drop_rates: tuple[float, float] = (0.2, 0.7)
    contrastive_weight: float = 1.0
    temperature: float = 0.6
    spatial_weight: float = 0.0  # it gains nothing on smoothed inputs
    spatial_distances: bool = True
    triplet_weight: float = 3.0
    reconstruction_weight: float = 3.0
    sum_slices: bool = False
    margin: float = 9.0
    n_matches: int = 20
    match_spots: int = 1500
    use_alignment: bool = True
    batch_size: int = 256
    learning_rate: float = 0.01
    anneal: bool = True
    steps: int = 0
    min_steps: int = 100
    patience: int = 50

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in _CHOICES:
                valid, wanted = value in _CHOICES[name], f"one of {', '.join(_CHOICES[name])}"
            elif name.endswith("rates"):
                valid = np.shape(value) == (2,) and all(
                    isinstance(v, _WHOLE | _REAL) and 0 <= v < 1 for v in value
                )
                wanted = "two numbers from 0 to below 1"
            elif field.type is bool:
                valid, wanted = isinstance(value, bool | np.bool_), "True or False"
            else:
                whole, zero = field.type is not float, name.endswith(("weight", "steps"))
                number = isinstance(value, _WHOLE if whole else _WHOLE | _REAL) and np.isfinite(value)
                valid = bool(value >= 0 if zero else value > 0) if number else value is field.default
                wanted = f"a {'whole ' * whole}number {'from' if zero else 'above'} 0"
            if not valid:
                raise InputError(f"The embedding option {name} is {value!r}. It must be {wanted}.")

    @property
    def needs_network(self) -> bool:
        """False if the network would take no steps, and so return its inputs."""
        return bool(self.steps or self.width or self.inputs == "genes" or not self.shortcut)

    def changed(self, changes: dict[str, Any]) -> "Settings":
        """These settings with `changes`. An option of the network asks for it to be trained."""
        if not self.steps and changes.keys() - _OF_INPUTS:
            changes = {"steps": STEPS} | changes
        return replace(self, **changes)


PRESETS = {
    "default": Settings(),
    "paper": Settings(
        inputs="genes",
        n_genes=3000,
        n_components=50,
        edge_weight=1.0,
        width=50,
        shortcut=False,
        hidden=100,
        head=256,
        spatial_weight=1.5,
        triplet_weight=1.0,
        margin=1.0,
        spatial_distances=False,
        reconstruction_weight=0.0,
        sum_slices=True,
        n_matches=50,
        match_spots=5000,
        use_alignment=False,
        batch_size=128,
        learning_rate=0.001,
        anneal=False,
        steps=1500,
        min_steps=500,
        patience=100,
    ),
}
