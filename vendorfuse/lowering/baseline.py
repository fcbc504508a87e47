"""Compile what Inductor would run in an op's place, so that the op can be timed against it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from vendorfuse.torch_compat.inductor import compiled_without_dynamo


def compile_baseline(
    work: Callable[[Any, Any], Sequence[Tensor]], example: Any, config: Any, **options: Any
) -> Callable[[Any], list[Tensor]]:
    """`work(args, config)` for arguments that differ from the example only in their tensors' values."""
    names = [name for name, arg in example._asdict().items() if isinstance(arg, Tensor)]

    def tensors_of(args: Any) -> list[Tensor]:
        return [getattr(args, name) for name in names]

    def of_tensors(*tensors: Tensor) -> Sequence[Tensor]:
        return work(example._replace(**dict(zip(names, tensors))), config)

    compiled = compiled_without_dynamo(of_tensors, tensors_of(example), options)
    return lambda args: list(compiled(*tensors_of(args)))
