"""Check results against a run in higher precision, allowing for the error that eager itself makes."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vendorfuse.benchmark.errors import is_out_of_memory, one_line
from vendorfuse.benchmark.models import Workload, quantization
from vendorfuse.benchmark.step import Call, Results, Step, copied
from vendorfuse.lowering.config import dtype_name

# This catches a wrong result. The tests hold the kernels to a stricter rule.
EAGER_ERROR_FACTOR = 3
MIN_TOLERANCES = {torch.bfloat16: 2**-8, torch.float16: 2**-10}  # relative; eager may be exact by luck
MIN_TOLERANCE_FP32 = 2e-5
MAX_EAGER_ERROR = 0.25


@dataclass(frozen=True)
class Accuracy:
    error: float  # the norm of the difference over the reference's, all results together
    fault: str | None


class AccuracyCheck:
    def __init__(self, workload: Workload) -> None:
        self.notes: list[str] = []
        self._workload = workload
        self._start = [tensor.detach().clone() for tensor in workload.inputs]
        narrowest = min(workload.dtypes, key=lambda dtype: dtype.itemsize)
        self._floor = MIN_TOLERANCES.get(narrowest, MIN_TOLERANCE_FP32)

        wide = torch.float32 if narrowest.itemsize < 4 else torch.float64
        self.reference = dtype_name(wide)
        try:
            self._wanted = Step(replace(copied(workload, lambda tensor: _widened(tensor, wide)), autocast=None))()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            self.notes.append(f"Errors are against eager, as the model fails in {self.reference}: {one_line(error)}")
            self.reference = "eager"
            self._wanted = {name: tensor.double() for name, tensor in self._run(Step(workload)).items()}
        self._sizes = {name: _distance(0.0, wanted) for name, wanted in self._wanted.items()}
        self._eager = self._distances(self._run(Step(workload)))
        if not self._overall(self._eager) < MAX_EAGER_ERROR:
            self.notes.append("Eager is itself far from the reference, so the check of results says little.")

    def __call__(self, call: Call) -> Accuracy:
        got = self._run(call)
        if {name: t.shape for name, t in got.items()} != {name: t.shape for name, t in self._wanted.items()}:
            return Accuracy(math.inf, "its results differ from eager's in number or shape")
        distances, fault = self._distances(got), None
        for name, distance in distances.items():
            allowed = EAGER_ERROR_FACTOR * self._eager[name] + self._floor * self._sizes[name]
            if math.isfinite(allowed) and not distance <= allowed:
                fault = fault or f"{name} is off by {distance:.3g}, and eager's by {self._eager[name]:.3g}"
        return Accuracy(self._overall(distances), fault)

    def _run(self, call: Call) -> Results:
        with torch.no_grad():  # the model may have written to its inputs
            for tensor, start in zip(self._workload.inputs, self._start):
                if not torch.equal(tensor, start):
                    tensor.copy_(start)
        self._workload.rewind()
        return call()

    def _distances(self, got: Results) -> dict[str, float]:
        return {name: _distance(got[name], wanted) for name, wanted in self._wanted.items()}

    def _overall(self, distances: dict[str, float]) -> float:
        return math.hypot(*distances.values()) / (math.hypot(*self._sizes.values()) or 1)


def _widened(tensor: Tensor, wide: torch.dtype) -> Tensor:
    widened = quantization.dequantized(tensor.detach()).to(
        wide if tensor.is_floating_point() else tensor.dtype, copy=True
    )
    wrap = torch.nn.Parameter if isinstance(tensor, torch.nn.Parameter) else Tensor.requires_grad_
    return wrap(widened, tensor.requires_grad)


def _distance(got: Tensor | float, wanted: Tensor) -> float:
    """Over the elements that are finite in the reference."""
    difference = torch.where(wanted.isfinite(), wanted - got, 0)
    return torch.linalg.vector_norm(difference.to(torch.promote_types(difference.dtype, torch.float32))).item()
