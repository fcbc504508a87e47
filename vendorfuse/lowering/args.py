"""An op's arguments are a NamedTuple. A field's annotation gives its role, and a default of None makes it optional.

The same tuple holds tensors when the op runs, the graph's values in a match, and descriptions in a sample.
"""

import enum
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor


class Role(enum.Enum):
    FLOAT = enum.auto()
    ACTIVATION = enum.auto()  # a large input. Inductor could have computed it inside a kernel of its own
    WEIGHT = enum.auto()  # of a matmul, perhaps quantized. A dependent launch may prefetch it
    PREFETCHED = enum.auto()  # a vector that is prefetched with the weights
    TABLE = enum.auto()  # small, and read many times over
    WRITTEN = enum.auto()  # updated in place
    DEPENDENCY = enum.auto()  # not read: the result of an earlier op, which this one then follows
    INDEX = enum.auto()
    MASK = enum.auto()
    ZERO_POINT = enum.auto()  # of a quantized weight: an integer or a float
    NUMBER = enum.auto()  # a Python float


Float = Annotated[Any, Role.FLOAT]
Activation = Annotated[Any, Role.ACTIVATION]
Weight = Annotated[Any, Role.WEIGHT]
Prefetched = Annotated[Any, Role.PREFETCHED]
Table = Annotated[Any, Role.TABLE]
Written = Annotated[Any, Role.WRITTEN]
Dependency = Annotated[Any, Role.DEPENDENCY]
Index = Annotated[Any, Role.INDEX]
Mask = Annotated[Any, Role.MASK]
ZeroPoint = Annotated[Any, Role.ZERO_POINT]
Number = Annotated[Any, Role.NUMBER]

KERNEL_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
QUANTIZED = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_DTYPES = {
    Role.WEIGHT: (*KERNEL_FLOATS, *QUANTIZED),
    Role.TABLE: (*KERNEL_FLOATS, torch.complex64),
    Role.INDEX: (torch.int32, torch.int64),
    Role.MASK: (torch.bool, *KERNEL_FLOATS),
    Role.ZERO_POINT: (*KERNEL_FLOATS, torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
}


def dtypes_of(role: Role) -> tuple[torch.dtype, ...]:
    """Those that kernels take for it."""
    return _DTYPES.get(role, KERNEL_FLOATS)


def roles(args_type: type) -> dict[str, Role]:
    return {name: annotation.__metadata__[0] for name, annotation in args_type.__annotations__.items()}


def names_with(args_type: type, *wanted: Role) -> list[str]:
    return [name for name, role in roles(args_type).items() if role in wanted]


def with_role(args: Any, *wanted: Role) -> list[Any]:
    """Those of the arguments that are given and have one of these roles."""
    return [arg for arg, role in zip(args, roles(type(args)).values()) if role in wanted and arg is not None]


def needs_gradient(args: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def with_signature(function: Callable[..., Any], args_type: Any, returns: Any) -> Callable[..., Any]:
    """The function, declared to take these arguments, a config and a tag. Torch infers a schema from that."""
    annotations: dict[str, Any] = {}
    for name, role in roles(args_type).items():
        is_optional = args_type._field_defaults.get(name, ...) is None
        annotations[name] = float if role is Role.NUMBER else Tensor | None if is_optional else Tensor
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
        for name, annotation in (annotations | {"config": str, "tag": str}).items()
    ]
    function.__signature__ = inspect.Signature(parameters, return_annotation=returns)  # type: ignore[attr-defined]
    return function
