"""Without a GPU, launch the sm90 kernels as far as the driver: a replay must hand it what Triton's own launch did.

A script, because it needs a process without TRITON_INTERPRET.
"""

from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from vendorfuse.lowering import availability, catalogue, self_check, targets


def comparable(argument):
    """A tensor or a descriptor by all but its address, which is new for each result."""
    if torch.is_tensor(argument):
        return argument.shape, argument.stride(), argument.dtype
    if hasattr(argument, "base"):
        return type(argument), vars(argument) | {"base": comparable(argument.base)}
    return argument


def main():
    calls = []
    driver = mock.Mock(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0,
        get_current_stream=lambda _: 7, launcher_cls=lambda *_: lambda *args: calls.append(args),
    )  # fmt: skip
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 232448}
    driver.utils.load_binary.return_value = 1, 2, 168, 0, 1024
    triton.runtime.driver.set_active(driver)
    availability.why_not_runnable = lambda *_: availability.triton_problem()
    targets.detect = lambda _: targets.named("sm90")

    entries = {entry.name: entry for entry in catalogue.entries(targets.named("sm90"))}
    for name in ("linear+quick_gelu+linear", "add+rms_norm+linear (1 row)"):
        probe = entries[name].probe(256, 512, torch.bfloat16)
        args = self_check.arguments(probe, torch.device("cpu"), backward=False)
        calls.clear()
        with self_check.switched_off():
            for _ in range(2):
                probe.call("sm90", *args)
        first, again = ([comparable(arg) for arg in (*call[:6], *call[9:])] for call in calls)  # less the hooks' data
        assert first == again, (first, again)
        assert getattr(calls[1][9], "base", calls[1][9]).data_ptr() == args[0].data_ptr()
    print("replayed")


if __name__ == "__main__":
    main()
