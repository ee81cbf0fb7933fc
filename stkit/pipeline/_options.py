"""What a run is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stkit import _access
from stkit.errors import InputError
from stkit.tl._align_pair import check_settings, representations

STEPS = ("align", "center", "embed", "domains", "denoise", "markers", "benchmark")


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `stkit run`.

    Attributes
    ----------
    steps
        Any of `STEPS`. What they need is added.
    label_key
        The column of `obs` to score against and show; "label" by default, if there is one. Never used to fit.
    n_domains
        How many domains, and clusters of the centre, to find. By default the data decide.
    domain_method, embedding_key
        The `method` of `stkit.tl.domains`, and a representation of the inputs to use in place of the embedding.
    batch_key, device
        As for `stkit.tl.embed`.
    reference
        The condition that the others are compared with; by default the first.
    alpha, overlap, warp, scale, allow_mirror, use_rep
        As for `stkit.tl.align`.
    min_slices
        Genes that fewer slices measured are left out, as by `stkit.io.read_slices`.
    landmarks
        A table with the columns a, b, x_a, y_a, x_b and y_b. They are kept with the folder's edits for later runs.
    template, parameters
        The report's template, or None for no report, and values for its parameters cell.
    """

    steps: Sequence[str] = STEPS
    label_key: str | None = None
    n_domains: int | None = None
    domain_method: str | None = None
    embedding_key: str | None = None
    batch_key: str | None = None
    reference: str | None = None
    alpha: float = 0.1
    overlap: float | Literal["auto"] = "auto"
    warp: bool = True
    scale: float | Literal["auto"] = "auto"
    allow_mirror: bool = True
    min_slices: int = 2
    use_rep: str | Sequence[str] | None = None
    landmarks: str | Path | None = None
    device: str = "auto"
    rng: int = 0
    template: str | Path | None = "dataset"
    parameters: Mapping[str, Any] = field(default_factory=dict)

    @property
    def representations(self) -> list[str]:
        """The names in `use_rep`, where "X" stands for expression."""
        return representations(self.use_rep)

    def __post_init__(self) -> None:
        wanted = {self.steps} if isinstance(self.steps, str) else set(self.steps)
        for step in wanted:
            _access.lookup(dict.fromkeys([*STEPS, "stack", "report"]), step, "The list of steps")
        prerequisites = {
            "stack": "align",
            "center": "align",
            "markers": "center" if "center" in wanted else "domains",  # the centre has markers of its own
            "domains": "domains" if self.embedding_key else "embed",
            "denoise": "embed",
        }
        for step, prerequisite in prerequisites.items():
            wanted |= {prerequisite} if step in wanted else set()
        object.__setattr__(self, "steps", tuple(step for step in STEPS if step in wanted))
        if self.n_domains is not None and self.n_domains < 1:
            raise InputError(f"n_domains is {self.n_domains}. It must be at least 1.")
        if self.rng < 0:
            raise InputError(f"rng is {self.rng}. It must not be negative.")
        check_settings(
            self.alpha, None, None, self.overlap, self.warp, self.scale, self.allow_mirror, self.rng
        )
