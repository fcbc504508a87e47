"""`aot_compile`, which makes a result fit to be saved only if the backend is Inductor itself."""

import dataclasses
import inspect
import pickle
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

_Compiled = Callable[..., Any]


def is_ahead_of_time() -> bool:
    """Whether `aot_compile` has called the backend. The settings that it makes are not its alone."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "aot_compile_fullgraph":
        frame = frame.f_back
    return frame is not None


def saveable(compiled: _Compiled, gm: GraphModule, wrap: Callable[[_Compiled], _Compiled] | None) -> _Compiled:
    """`wrap(compiled)`, now and after loading. `wrap` is saved by its name."""
    from torch._dynamo.aot_compile import BundledAOTAutogradSerializableCallable as Bundle
    from torch._dynamo.aot_compile import SerializableCallable

    SerializableCallable.register(_Saveable)
    if hasattr(Bundle, "from_backend_id"):  # torch 2.9
        return _Saveable(Bundle.from_backend_id(gm._backend_id), wrap)
    return _Saveable(Bundle(compiled), wrap)


@dataclasses.dataclass
class _Saveable:
    """A saved file names this class, so loading it imports vendorfuse, which registers the ops."""

    bundle: Any
    wrap: Callable[[_Compiled], _Compiled] | None

    def __post_init__(self) -> None:
        call = self.bundle.compiled_fn
        self._call = self.wrap(call) if self.wrap else call

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "_Saveable") -> bytes:
        kind = type(fn.bundle)
        return pickle.dumps((kind, kind.serialize_compile_artifacts(fn.bundle), fn.wrap))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "_Saveable":
        kind, artifacts, wrap = pickle.loads(data)
        return cls(kind.deserialize_compile_artifacts(artifacts), wrap)
