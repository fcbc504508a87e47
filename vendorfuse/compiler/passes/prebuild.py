"""Start building the kernels that Inductor will not build, so that they are ready when it is."""

from vendorfuse.compiler.ir.value import signature
from vendorfuse.compiler.passes.state import GraphState
from vendorfuse.compiler.report.build import site_in_detail
from vendorfuse.lowering.runtime.availability import runs_on_own_hardware


def start_builds(state: GraphState) -> None:
    """Layers repeat their calls, so each is looked at once."""
    calls = {(signature(d.match.fake_args), d.match.config, d.match.trains): d for d in state.lowered}
    for decision in calls.values():
        device = decision.match.result.tensor.device
        if state.build and decision.match.op.is_replayed and runs_on_own_hardware(decision.target, device):
            for launch in site_in_detail(decision).launches:
                state.build(launch, device)
