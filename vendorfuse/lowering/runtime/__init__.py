"""From a fused op's call to its kernels' launches, and what happens when one fails.

`dispatch` chooses between kernels and reference. A `kernel_op` gives a `plan`, which one of four executors takes:
`inductor`, `eager`, `replay` or `recording`.
"""
