"""What a timing found."""

import json
import statistics
from collections.abc import Sequence
from typing import NamedTuple

MIN_SPEED_UP = 1.03  # a smaller gain is within the noise of so short a timing


class Timing(NamedTuple):
    us: float = 0.0
    baseline_us: float = 0.0
    candidate: int = 0  # the fastest, of an op that has several
    is_noisy: bool = False  # the rounds disagree on whether it wins
    fault: str | None = None  # why there are no times

    @classmethod
    def of(cls, ours: Sequence[float], baseline: Sequence[float], candidate: int = 0) -> "Timing":
        """From each round's microseconds. It is noisy if the two middle halves overlap, and are not both narrow."""
        (low, us, high), (baseline_low, baseline_us, baseline_high) = map(statistics.quantiles, (ours, baseline))
        overlap = low <= baseline_high and baseline_low <= high
        is_wide = max(high / low, baseline_high / baseline_low) > MIN_SPEED_UP
        return cls(round(us, 2), round(baseline_us, 2), candidate, is_noisy=overlap and is_wide)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Timing":
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @property
    def speed_up(self) -> float:
        return self.baseline_us / self.us

    @property
    def why_lost(self) -> str | None:
        if self.fault:
            return self.fault
        if self.is_noisy:
            return "its timing on this card was too noisy to tell"
        if self.speed_up < MIN_SPEED_UP:
            return f"on this card it ran at {self.speed_up:.2f} times Inductor's speed"
        return None
