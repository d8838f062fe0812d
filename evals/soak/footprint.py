"""Judges whether one process's resident memory is flat."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from .tally import Invariant, Violation

PARTS = 6
WARM_UP_PARTS = 2
LEAST_SAMPLES = 3 * PARTS


@dataclass(frozen=True)
class Footprint:
    """The median of each sixth of a process's life, in MiB. A median ignores a guest's brief hoard."""

    medians_mib: list[float]
    peak_mib: float
    # From the first part after the warm-up to the last.
    growth_mib: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Footprint":
        """`samples` are evenly spaced in time."""
        count = len(samples)
        if count < LEAST_SAMPLES:
            raise Violation(Invariant.FLAT_MEMORY, f"{count} samples are too few to judge; raise --seconds")
        parts = [samples[count * part // PARTS : count * (part + 1) // PARTS] for part in range(PARTS)]
        medians = [round(median(part), 1) for part in parts]
        return cls(medians, round(max(samples), 1), round(medians[-1] - medians[WARM_UP_PARTS], 1))

    def check(self, bound_mib: float) -> None:
        if self.growth_mib > bound_mib:
            detail = f"it grew by {self.growth_mib} MiB after the warm-up, and the bound is {bound_mib:g}"
            raise Violation(Invariant.FLAT_MEMORY, detail)
