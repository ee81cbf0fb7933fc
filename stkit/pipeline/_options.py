"""What a run is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from stkit import _access
from stkit.errors import InputError

STEPS = ("align", "center", "embed", "domains", "denoise", "markers", "benchmark")
_NEEDS = {"stack": "align", "center": "align", "markers": "domains", "domains": "embed", "denoise": "embed"}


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
    alpha, overlap, warp, scale, allow_mirror
        As for `stkit.tl.align_pair`.
    template, parameters
        The report's template, or None for no report, and values for its parameters cell.
    """

    steps: Sequence[str] = STEPS
    label_key: str | None = None
    n_domains: int | None = None
    alpha: float = 0.1
    overlap: float | Literal["auto"] = "auto"
    warp: bool = True
    scale: float | Literal["auto"] = "auto"
    allow_mirror: bool = True
    device: str = "auto"
    rng: int = 0
    template: str | Path | None = "dataset"
    parameters: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        wanted = {self.steps} if isinstance(self.steps, str) else set(self.steps)
        for step in wanted:
            _access.lookup(dict.fromkeys([*STEPS, "stack", "report"]), step, "The list of steps")
        for step, need in _NEEDS.items():
            if step in wanted and not (
                step == "markers" and "center" in wanted
            ):  # the centre has its own markers
                wanted.add(need)
        object.__setattr__(self, "steps", tuple(step for step in STEPS if step in wanted))
        if self.n_domains is not None and self.n_domains < 1:
            raise InputError(f"n_domains is {self.n_domains}. It must be at least 1.")
        if self.rng < 0:
            raise InputError(f"rng is {self.rng}. It must not be negative.")
