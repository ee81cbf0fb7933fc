"""Whether to believe a registration."""

from dataclasses import dataclass
from typing import Literal

from stkit.registration import constants as const

Verdict = Literal["good", "doubtful", "no match"]


@dataclass(frozen=True)
class Grounds:
    """What expression says about a registration. `PairAlignment` explains the fields."""

    evidence: float
    p_value: float
    lead: float
    correlation: float
    agreement: float
    shared_area: float
    strain: float

    @property
    def is_significant(self) -> bool:
        return self.p_value < const.SIGNIFICANCE

    @property
    def is_ambiguous(self) -> bool:
        return self.lead < const.LEAD

    @property
    def shared_detail(self) -> float:
        """The agreement for each spot of both slices, less the share of it that chance reaches."""
        return self.agreement * self.shared_area * (1 - 1 / self.evidence)

    @property
    def is_alike(self) -> bool:
        """A search can always find a small likeness, so one that chance explains must hold over both slices."""
        return self.correlation * (1 if self.is_significant else self.shared_area) >= const.ALIKE


def judge(grounds: Grounds, *, by_hand: bool, displaced: bool) -> tuple[Verdict, str]:
    """The verdict and its reason, for a pose that landmarks may have set, or that the plan may have moved."""
    if not grounds.is_alike:
        if by_hand:
            return "doubtful", "The pose rests on the landmarks; expression does not confirm it."
        return "no match", "The slices agree no better than unrelated tissues do."
    doubts = {
        "Expression alone would place the slice elsewhere.": (
            displaced or (by_hand and grounds.lead < -const.LEAD)
        ),
        "Another pose fits about as well, as on a symmetric or layered tissue. Landmarks would settle it.": (
            grounds.is_ambiguous and not by_hand
        ),
        "The slices look alike, but their pattern is so simple that unrelated tissues could share it.": (
            not grounds.is_significant
        ),
        "The slices share a broad pattern but little detail, as other parts of one organ could.": (
            grounds.shared_detail < const.DETAIL and not by_hand
        ),
        "The slices agree only under a strong warp. The tissue may be torn or in pieces.": (
            grounds.strain > const.MAX_STRAIN
        ),
    }
    for reason, holds in doubts.items():
        if holds:
            return "doubtful", reason
    return "good", "The slices agree far better than unrelated tissues do, and at no other pose."
