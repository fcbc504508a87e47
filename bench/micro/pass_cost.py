"""The CPU time of our pass beside that of Dynamo's trace, by the number of layers of a narrow Qwen3.

python -m bench.micro.pass_cost 32 320
"""

import argparse
import gc
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
import transformers
from tabulate import tabulate
from torch.fx import GraphModule

from vendorfuse.compiler.options import Options
from vendorfuse.compiler.pipeline import fuse
from vendorfuse.lowering.runtime import availability


def measure(layers: int) -> dict[str, float]:
    config = transformers.Qwen3Config(
        vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=layers, num_attention_heads=4,
        num_key_value_heads=2, head_dim=32,
    )  # fmt: skip
    model, row = transformers.Qwen3Model(config).bfloat16(), {}

    def backend(gm: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        traced, nodes = time.process_time(), len(gm.graph.nodes)
        with mock.patch.object(availability, "why_not_runnable", return_value=None):  # no kernel will be launched
            report = fuse(gm, Options(target="sm90"))
        seconds = time.process_time() - traced
        row.update({"layers": layers, "nodes": nodes, "sites": len(report.sites), "trace, s": traced - start})
        row.update({"pass, s": seconds, "pass, ms a node": 1e3 * seconds / nodes})
        raise _MeasuredError

    torch.compiler.reset()
    gc.collect()
    start = time.process_time()
    try:
        torch.compile(model, backend=backend, fullgraph=True)(torch.zeros(2, 8, dtype=torch.long), use_cache=False)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if not isinstance(error.inner_exception, _MeasuredError):
            raise
    return row


class _MeasuredError(Exception):
    """Spares the rest of the compile."""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="+")
    depths = parser.parse_args().layers
    availability.triton_problem()  # imports, here and in a first small compile, are no part of the cost
    measure(1)
    print(tabulate(map(measure, depths), "keys", "github", floatfmt=".2f"))
