"""Detection, and launch settings that stay inside the device's limits."""

import itertools
from unittest import mock

import pytest
import torch

from vendorfuse.lowering import targets
from vendorfuse.lowering.targets.plans import Problem


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [
        ("NVIDIA A100-SXM4-80GB", (8, 0), "sm80"),
        ("NVIDIA L4", (8, 9), "sm80"),
        ("NVIDIA H200", (9, 0), "sm90"),
        ("NVIDIA B200", (10, 0), "sm100"),
        ("Tesla T4", (7, 5), "generic"),
        ("AMD Instinct MI300X", (9, 4), "generic"),
    ],
)
def test_detection(name, capability, expected):
    card = {
        "is_available": lambda: True,
        "get_device_name": lambda _: name,
        "get_device_capability": lambda _: capability,
    }
    with mock.patch.multiple(torch.cuda, **card):
        assert targets.detect(torch.device("cuda")).name == expected


@pytest.mark.parametrize("name", ["sm80", "sm90", "sm100", "generic"])
def test_settings_cover_the_row_and_fit_the_device(name):
    target = targets.named(name)
    widths = [2**power + step for power in range(19) for step in (0, 1)]
    for sizes in itertools.product([1, 64, 513, 10**6], widths, [True, False], [True, False], [2, 6, 20]):
        problem = Problem(*sizes)
        forward, backward = target.norm_forward(problem), target.norm_backward(problem)
        if target.holds_whole(problem):
            assert problem.width <= min(forward.block, backward.tile.block) <= target.widest_row
        else:
            assert backward.dots
        assert (backward.stages - 1) * backward.tile.rows * backward.tile.block * problem.loads <= target.shared_bytes
        others = backward.dots, backward.dw, target.pointwise(problem), target.column_sums(problem)
        for tile in filter(None, (forward, backward.tile, *others)):
            assert tile.warps <= 32 and all(size.bit_count() == 1 for size in (tile.rows, tile.block, tile.warps))


def test_row_counts_fall_into_a_few_size_classes():
    problems = [Problem(rows, 4096, True, True, 4) for rows in range(1, 20000, 7)]
    assert len(set(map(targets.named("sm90").norm_forward, problems))) <= 3
