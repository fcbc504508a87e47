"""The host's time for one launch of ours, beside `torch.mm`'s: `python -m bench.micro.launch_cost`.

Each is a chain of layers so small that the card waits for the host.
"""

import statistics
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor

import vendorfuse
from bench.operators.contenders import compiled
from vendorfuse.lowering.tuning import timer

LAYERS, WIDTH = 48, 128

Chain = Callable[[Tensor, list[Tensor]], Tensor]


def products(x: Tensor, weights: list[Tensor]) -> Tensor:
    for weight in weights:
        x = torch.mm(x, weight)
    return x


def activated(x: Tensor, weights: list[Tensor]) -> Tensor:
    for weight in weights:
        x = F.silu(F.linear(x, weight))
    return x


def us_per_layer(chain: Chain, rows: int) -> float:
    """The cost of calling a compiled function is in it too."""
    x, *weights = (torch.randn(n, WIDTH, device="cuda").bfloat16() / 8 for n in (rows, *[WIDTH] * LAYERS))
    times = []
    for _ in range(200):
        torch.cuda.synchronize()
        times.append(timer.host_ms(lambda: chain(x, weights), repeats=1, wait=lambda: None))
    return 1e3 * statistics.median(times) / LAYERS


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("bench.micro.launch_cost needs a GPU, and torch sees none")
    options = {"vendorfuse.force": True, "vendorfuse.strict": True}
    with vendorfuse.record() as report:
        chains = {
            "`torch.mm`, eager": products,
            "`torch.mm` and an activation, by Inductor": compiled(activated),
            "ours": compiled(activated, backend="vendorfuse", options=options),
        }
        table = [[name, *(us_per_layer(chain, rows) for rows in (128, 1))] for name, chain in chains.items()]
    assert {site.kernel for site in report.sites} == {"linear", "linear_decode"}
    print(tabulate(table, ["microseconds", "128 rows (GEMM)", "1 row (decode)"], tablefmt="github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
