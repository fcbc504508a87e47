"""`aot_compile`, which makes a result fit to be saved only if the backend is Inductor itself."""

import inspect
import pickle
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

_Compiled = Callable[..., Any]
_Wrap = Callable[[_Compiled], _Compiled] | None


def is_ahead_of_time() -> bool:
    """Whether `aot_compile` has called the backend. On torch 2.9, no setting tells it from `caching_precompile`."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "aot_compile_fullgraph":
        frame = frame.f_back
    return frame is not None


def saveable(compiled: _Compiled, gm: GraphModule, wrap: _Wrap, before_loading: Callable[[], None]) -> _Compiled:
    """`wrap(compiled)`, now and after loading. Both functions are pickled."""
    from torch._dynamo import aot_compile

    aot_compile.SerializableCallable.register(_Saveable)
    bundle: Any = aot_compile.BundledAOTAutogradSerializableCallable
    if hasattr(bundle, "from_backend_id"):  # torch 2.9
        return _Saveable(bundle.from_backend_id(gm._backend_id), wrap, before_loading)
    return _Saveable(_Bundle(compiled), wrap, before_loading)


class _Saveable:
    """A saved file names this class, so loading it imports vendorfuse."""

    def __init__(self, bundle: Any, wrap: _Wrap, before_loading: Callable[[], None]) -> None:
        self._bundle, self._wrap, self._before_loading = bundle, wrap, before_loading
        self._call = wrap(bundle.compiled_fn) if wrap else bundle.compiled_fn

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "_Saveable") -> bytes:
        kind = type(fn._bundle)
        return pickle.dumps((kind, kind.serialize_compile_artifacts(fn._bundle), fn._wrap, fn._before_loading))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "_Saveable":
        kind, artifacts, wrap, before_loading = pickle.loads(data)
        before_loading()
        return cls(kind.deserialize_compile_artifacts(artifacts), wrap, before_loading)


class _Bundle:
    """Torch's own also saves the table of hosted kernels, and writes it over that of the process that loads it.

    Other graphs would then get the wrong kernels. Inductor's code holds their source and needs no table.
    """

    def __init__(self, compiled_fn: Any) -> None:
        self.compiled_fn = compiled_fn

    @classmethod
    def serialize_compile_artifacts(cls, fn: "_Bundle") -> bytes:
        from torch._functorch import config

        with config.patch(bundled_autograd_cache=True):
            return pickle.dumps(fn.compiled_fn.serialize())

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "_Bundle":
        from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

        return cls(deserialize_bundled_cache_entry(pickle.loads(data)))
