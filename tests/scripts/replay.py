"""Without a GPU, launch the sm90 kernels as far as the driver: a replay must hand it what Triton's own launch did.

A script, because it needs a process without TRITON_INTERPRET.
"""

import itertools
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from vendorfuse.lowering import ops as fused_ops
from vendorfuse.lowering import targets
from vendorfuse.lowering.runtime import availability, replay, self_check


def comparable(argument):
    """What the driver makes of it."""
    return argument.data_ptr() if torch.is_tensor(argument) else argument


def main():
    calls = []
    nvidia.compile_module_from_src = lambda **_: mock.Mock(launch=lambda *args: calls.append(args))
    nvidia.library_dirs = list
    driver = mock.Mock(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0,
        get_current_stream=lambda _: 7, launcher_cls=nvidia.CudaLauncher,
    )  # fmt: skip
    driver.utils.fill_tma_descriptor = lambda *args: args
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 232448}
    driver.utils.load_binary.return_value = 1, 2, 168, 0, 1024
    triton.runtime.driver.set_active(driver)
    availability.why_not_runnable = lambda *_: availability.triton_problem()
    targets.detect = lambda _: targets.named("sm90")

    # The nth result of a call gets the same address each time.
    made, count = {}, itertools.count()

    def empty(sizes, dtype):
        return made.setdefault((next(count), tuple(sizes)), torch.empty(sizes, dtype=dtype))

    torch.Tensor.new_empty = lambda like, sizes, dtype=None: empty(sizes, dtype or like.dtype)
    replay.allocator = lambda _: lambda sizes, _, dtype: empty(sizes, dtype)

    examples = {example.name: example for example in fused_ops.examples(targets.named("sm90"))}
    for name, launches in (("linear+quick_gelu+linear", 1), ("layer_norm+linear (16 rows)", 2)):
        sample = examples[name].sample(256, 512, torch.bfloat16)
        args, others = (self_check.arguments(sample, torch.device("cpu"), backward=False) for _ in range(2))
        calls.clear()
        for given in (args, others, args):
            count = itertools.count()
            self_check.caller(sample, "sm90")(*given)
        assert len(calls) == 3 * launches
        seen = [[comparable(arg) for arg in (*call[:10], *call[13:])] for call in calls]  # less the hooks
        assert seen[:launches] == seen[-launches:] != seen[launches:-launches], seen
    print("replayed")


if __name__ == "__main__":
    main()
