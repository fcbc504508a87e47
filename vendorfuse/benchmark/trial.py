"""One model in one phase: compile each contender, then check and time them all."""

import contextlib
import dataclasses
import gc
import importlib.metadata
import math
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch

from vendorfuse.benchmark import contenders, models, profiling, timing
from vendorfuse.benchmark.accuracy import AccuracyCheck
from vendorfuse.benchmark.errors import UsageError, as_usage_error, is_out_of_memory, one_line
from vendorfuse.benchmark.models.workload import stored_bytes
from vendorfuse.benchmark.step import Call, Step, switch_off_dropout
from vendorfuse.compiler.report.model import Report, collecting
from vendorfuse.lowering import tag
from vendorfuse.lowering.config import dtype_name
from vendorfuse.lowering.runtime.availability import interpreting
from vendorfuse.lowering.runtime.recording import kernel_names
from vendorfuse.lowering.tuning import timer
from vendorfuse.torch_compat.inductor import caches_in, mode_options, room_for_backends

SCHEMA_VERSION = 1
EAGER_SHARE = 0.25  # of the others' time: eager is far from the compilers, and needs no fine figure
GENERATE_MODE = "reduce-overhead"  # the default of transformers' CompileConfig


@dataclass(frozen=True)
class Method:
    """How to measure. `also` names extra contenders, and each contender runs for `seconds` in each round."""

    mode: str = "default"
    also: tuple[str, ...] = ()
    seconds: float = 2.0
    rounds: int = 3
    profile: bool = False


def default_device() -> torch.device:
    found = torch.accelerator.current_accelerator(check_available=True)
    return found if found and found.type != "mps" else torch.device("cpu")  # Apple's has no float64, and no Triton


def environment(device: torch.device) -> dict[str, Any]:
    is_cpu = device.type == "cpu"
    card = f"CPU ({platform.machine()})" if is_cpu else torch.get_device_module(device).get_device_name(device)
    versions = {}
    for package in ("torch", "triton", "transformers", "diffusers", "peft", "torchao", "liger-kernel", "vendorfuse"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"schema_version": SCHEMA_VERSION, "card": card, "versions": versions, "source": tag.version()}


class Trial:
    """`compile` may run beside other processes. `measure` must have the machine to itself.

    Each contender's caches are a folder of its name in `caches`. By default they start empty.
    """

    def __init__(
        self,
        request: models.Request,
        method: Method,
        device: torch.device,
        progress: Callable[[str], None],
        caches: str | None = None,
    ) -> None:
        if request.phase == "generate" and method.mode == "default":
            method = dataclasses.replace(method, mode=GENERATE_MODE)
        self.request, self.method, self.device, self.progress = request, method, device, progress
        self._wait = torch.get_device_module(device).synchronize
        self._own_folder = tempfile.TemporaryDirectory(prefix="vendorfuse-bench-", ignore_cleanup_errors=True)
        self._caches = caches or self._own_folder.name
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None  # the default cannot be captured
        self._calls: dict[str, Call] = {}
        self._report = Report()
        self.notes: list[str] = []
        # Ours compiles first, so that whatever the first compile of a model warms up counts against us.
        self._found: dict[str, dict[str, Any]] = {
            name: {} for name in ("vendorfuse", "inductor", "eager", *method.also)
        }

        progress(f"building {request.model}")
        with self._running():
            self.workload = models.load(request, device)
        if any(tensor.is_meta for tensor in (*self.workload.weights, *self.workload.inputs)):
            raise UsageError(f"{request.model} is on the meta device, where nothing can be timed")
        if self.workload.train and switch_off_dropout(self.workload):
            self.notes.append("Dropout is off, so that the results can be checked.")

    def run_eagerly(self) -> None:
        with self._running(), as_usage_error(f"{self.request.model} fails in eager PyTorch"):
            Step(self.workload)()

    def compile(self, only: str | None = None) -> dict[str, float]:
        """The seconds that each compiler took."""
        with self._running():
            with as_usage_error("torch.compile does not work here"):
                self._warm_up_compilers()
            for name in [only] if only else list(self._found):
                self.progress(f"{'starting' if name in contenders.EAGER else 'compiling'} {name}")
                with self._dropping_failed_extra(name):
                    call = contenders.make(name, self.workload, self.method.mode, self.request.dynamic)
                    if name not in contenders.EAGER:
                        self._found[name]["compile_s"] = self._compile(name, call)
                    self._calls[name] = call
        gc.collect()
        if self.device.type != "cpu":
            torch.accelerator.empty_cache()
        return {name: found["compile_s"] for name, found in self._found.items() if "compile_s" in found}

    def measure(self) -> dict[str, Any]:
        with self._running(), timing.gc_frozen():
            self.progress("running in higher precision")
            check = AccuracyCheck(self.workload)
            self.notes += check.notes
            self.progress("checking the results")
            for name, call in list(self._calls.items()):
                with self._dropping_failed_extra(name):
                    for _ in range(2):  # torch's own CUDA graphs replay from the third call
                        call()
                    self._check(name, call, check)
                    self._found[name]["peak_bytes"] = self._peak_bytes(call)
            # `generate` makes the step's inputs itself, and so could make Dynamo compile at any call.
            with torch.compiler.set_stance("fail_on_recompile") if self.workload.tokens else contextlib.nullcontext():
                self._time("plain", self._timed_calls)
            if self._captures_graphs:
                graphs = timing.Graphs()
                self._time("cuda_graph", self._captured(graphs, check))
            if self.method.profile:  # last, as launches stay slower once the profiler has run
                self._profile()
        return self._row(check.reference)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            with room_for_backends(len(self._found)):
                yield
            self._wait()

    @contextlib.contextmanager
    def _dropping_failed_extra(self, name: str) -> Iterator[None]:
        """An extra column that fails is left out with a note."""
        try:
            with as_usage_error(f"{name} cannot run {self.request.model}"):
                yield
        except UsageError as error:
            if name not in self.method.also:
                raise
            self.notes.append(str(error))
            self._calls.pop(name, None)
            del self._found[name]

    @property
    def _compiles_graphs(self) -> bool:
        return bool(mode_options(self.method.mode).get("triton.cudagraphs"))

    @property
    def _captures_graphs(self) -> bool:
        return self.device.type == "cuda" and not self._compiles_graphs and not self.workload.tokens

    @property
    def _timed_calls(self) -> dict[str, Call]:
        if self.workload.tokens:
            return {name: cast(Step, call).generate for name, call in self._calls.items()}
        return self._calls

    def _warm_up_compilers(self) -> None:
        """What a process loads at its first compile is no part of any contender's."""
        x = torch.ones(8, 8, device=self.device, requires_grad=self.workload.train)
        with torch.set_grad_enabled(self.workload.train):
            y = torch.compile(lambda x: (x @ x).softmax(-1), options={"fx_graph_cache": False})(x)
            if y.requires_grad:
                y.backward(torch.ones_like(y))

    def _compile(self, name: str, call: Call) -> float:
        """The seconds that the first call takes."""
        with caches_in(os.path.join(self._caches, name)), collecting(in_detail=False) as report:
            seconds = timer.host_ms(call, repeats=1, wait=self._wait) / 1e3
        if name == "vendorfuse":
            self._report = report
        return seconds

    def _check(self, name: str, call: Call, check: AccuracyCheck) -> None:
        """Keeps the worse of this accuracy and an earlier one."""
        accuracy, found = check(call), self._found[name]
        errors = accuracy.error, found.get("error", 0.0)
        found["error"] = max(errors) if None not in errors and math.isfinite(accuracy.error) else None
        found["fault"] = found.get("fault") or accuracy.fault

    def _peak_bytes(self, call: Call) -> int | None:
        """With the weights and the inputs. The allocator does not see into torch's own CUDA graphs."""
        if self.device.type == "cpu" or self._compiles_graphs or self.workload.tokens:
            return None
        return stored_bytes([*self.workload.weights, *self.workload.inputs]) + timing.peak_bytes(call)

    def _captured(self, graphs: timing.Graphs, check: AccuracyCheck) -> dict[str, Callable[[], None]]:
        self.progress("capturing CUDA graphs")
        replays = {}
        for name, call in self._calls.items():
            try:
                replays[name], for_results = graphs.capture(call)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                self.workload.rewind()
                self.notes.append(f"{name} cannot be captured as a CUDA graph: {one_line(error)}")
            else:
                self._check(name, for_results, check)
                del for_results  # the next graph may use their memory
        return replays

    def _time(self, how: str, calls: dict[str, Any]) -> None:
        seconds = {name: self.method.seconds * (EAGER_SHARE if name == "eager" else 1) for name in calls}
        about = self.method.rounds * sum(seconds.values())
        self.progress(f"timing {'with' if how == 'cuda_graph' else 'without'} CUDA graphs, for about {about:.0f} s")
        timed = {name: (call, seconds[name]) for name, call in calls.items()}
        results = timing.time_interleaved(timed, self.method.rounds, self._wait, pair=("inductor", "vendorfuse"))
        for name, times in results.items():
            self._found[name].setdefault("time_ms", {})[how] = times

    def _profile(self) -> None:
        self.progress("profiling")
        for name, call in self._timed_calls.items():
            if name not in contenders.EAGER:
                kernels = kernel_names() if name == "vendorfuse" else ()  # Liger's may have the same names
                self._found[name]["profile"] = profiling.by_kind(call, kernels, self.device, self._wait)

    def _caveats(self, lowered: int) -> Iterator[str]:
        if self.device.type == "cpu" and not lowered:
            yield "This is a CPU, so no kernel of ours is being timed: vendorfuse hands every graph to Inductor."
        elif lowered and interpreting():
            yield "Triton's interpreter runs our kernels, so no kernel of ours is being timed."
        elif not lowered:
            yield "Nothing was lowered, so no kernel of ours is being timed. `vendorfuse dump` says why."
        if self.device.type == "cuda" and self._compiles_graphs:
            yield f"In the mode {self.method.mode} the compilers replay CUDA graphs of their own."

    def _row(self, reference: str) -> dict[str, Any]:
        workload, sites = self.workload, self._report.sites
        lowered = sum(site.kernel is not None for site in sites)
        ours, inductor = (self._found[name].get("time_ms", {}) for name in ("vendorfuse", "inductor"))
        order = dict.fromkeys(["eager", "inductor", "vendorfuse", *self._found])
        return dataclasses.asdict(self.request) | {
            "batch": workload.batch,
            "seq": workload.seq,
            "mask": workload.mask,
            "capacity": workload.capacity,
            "tokens": workload.tokens,
            "dtype": dtype_name(workload.dtypes[0]),
            "mode": self.method.mode,
            "reference": reference,
            "weight_bytes": stored_bytes(workload.weights),
            "sites": {"found": len(sites), "lowered": lowered},
            "contenders": {name: self._found[name] for name in order},
            "speedup": {how: timing.speedup(inductor[how], ours[how]) for how in ours if how in inductor},
            "correct": not any(found["fault"] for found in self._found.values()),
            "notes": [*self._caveats(lowered), *self.notes],
        }
