"""Tell a fault from rounding, by running one program on many draws of its inputs and upstream gradients.

The accuracy rule measures by eager's error in the same row, which is now and then small by chance. Then eager, measured
by our error, misses as often as we do, and its errors are no smaller than ours. A fault is one-sided.
"""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from tests.support import compare

DRAWS = 100
WORST_RATIO = 1.1  # one more rounding beside four of eager's makes 1.12
STANDARD_ERRORS = 3
SIGNIFICANCE = 1e-3


@dataclass
class Verdict:
    draws: int = 0
    misses: int = 0  # draws on which we miss the rule
    eager_misses: int = 0  # and on which eager does, with the roles exchanged
    overflows: int = 0  # draws with a NaN or an infinity where eager and float64 have a number
    log_ratios: dict = field(default_factory=lambda: defaultdict(list))  # of our error to eager's, by tensor

    @property
    def ratio(self):
        """The geometric mean over the draws, for the worst tensor that differs from eager's."""
        return math.exp(max((statistics.fmean(logs) for logs in self.log_ratios.values() if any(logs)), default=0))

    @property
    def misses_more_often(self):
        """A sign test."""
        both = self.misses + self.eager_misses
        return sum(math.comb(both, count) for count in range(self.misses, both + 1)) / 2**both < SIGNIFICANCE

    @property
    def has_larger_errors(self):
        return any(
            statistics.fmean(logs) - STANDARD_ERRORS * statistics.pstdev(logs) / len(logs) ** 0.5
            > math.log(WORST_RATIO)
            for logs in self.log_ratios.values()
        )

    @property
    def is_fault(self):
        """Too few draws that eager gets right show nothing, and so excuse nothing."""
        return self.draws < DRAWS // 4 or self.overflows > 0 or self.misses_more_often or self.has_larger_errors

    def __str__(self):
        return (
            f"in {self.draws} draws we miss {self.misses} times and eager {self.eager_misses}, {self.overflows} "
            f"overflow, and our error is {self.ratio:.3g} times eager's"
        )


def judge(drawn, compiled, gradients):
    """`drawn(n)` is the program with its nth draw of inputs. The draw that raised the question, 0, is left out."""
    verdict = Verdict()
    for draw in range(1, DRAWS + 1):
        p = drawn(draw)
        args = list(p.inputs.values())
        torch.manual_seed(draw)
        eager = compare._run(p.reference(), args, gradients)
        exact = compare._run(p.reference(for_float64=True), args, gradients, eager.upstream, wide=True).values
        if all(torch.equal(_is_finite(value), _is_finite(exact[name])) for name, value in eager.values.items()):
            got = compare._run(p.called(compiled), args, gradients, eager.upstream)
            _count(verdict, got.values, eager.values, exact)
    return verdict


def _count(verdict, got, eager, exact):
    verdict.draws += 1
    verdict.overflows += any((_is_finite(eager[name]) & ~_is_finite(got[name])).any() for name in eager)
    misses = _misses(got, eager, exact)
    verdict.misses += misses
    # Other NaNs would count against both.
    has_same_nans = all(torch.equal(_is_finite(got[name]), _is_finite(eager[name])) for name in eager)
    verdict.eager_misses += has_same_nans and _misses(eager, got, exact)
    for name, value in eager.items():
        if value.numel():
            verdict.log_ratios[name].append(math.log(_error(got[name], exact[name]) / _error(value, exact[name])))


def _is_finite(tensor):
    return tensor.double().isfinite()


def _misses(values, yardstick, exact):
    try:
        for name in values:
            compare.assert_matches(name, values[name], yardstick[name], exact[name])
    except AssertionError:
        return True
    return False


def _error(value, exact):
    """The root mean square, each row against its own largest value. Less than an fp32 epsilon counts as that."""
    value, exact = compare._as_rows(value), compare._as_rows(exact)
    size = exact.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    relative = ((value - exact) / size).nan_to_num(0, 0, 0)
    return max(float(relative.square().mean().sqrt()), torch.finfo(torch.float32).eps)
