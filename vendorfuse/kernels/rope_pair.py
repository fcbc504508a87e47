"""`rope_forward` for q and k in one launch, for a few tokens, where a launch costs more than its work."""

import triton
import triton.language as tl

from vendorfuse.kernels.rope import rope_forward


@triton.jit(do_not_specialize=["rows", "middle_rows", "k_rows", "k_middle_rows"])
def rope_pair(
    X, W, COS, SIN, Y,
    rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner, table_outer, table_middle, table_inner,
    K_X, K_W, K_COS, K_SIN, K_Y,
    k_rows, k_eps, k_middle_rows, k_inner_rows, k_outer, k_middle, k_inner,
    k_table_outer, k_table_middle, k_table_inner,
    WIDTH: tl.constexpr, HALF: tl.constexpr, SECOND: tl.constexpr, OFFSET: tl.constexpr, ROUNDS: tl.constexpr,
    ALIGN: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, REST_BLOCK: tl.constexpr, PERSISTENT: tl.constexpr,
    BROADCAST_WEIGHT: tl.constexpr, UNSIGNED: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The grid's second axis chooses between the two. Its first is long enough for either."""
    if tl.program_id(1) == 0:
        rope_forward(
            X, W, COS, SIN, Y,
            rows, eps, middle_rows, inner_rows, x_outer, x_middle, x_inner, table_outer, table_middle, table_inner,
            None, None, None, None, None,
            WIDTH, HALF, SECOND, OFFSET, ROUNDS, ALIGN, ROWS, BLOCK, REST_BLOCK, PERSISTENT, BROADCAST_WEIGHT, UNSIGNED,
            INTERLEAVED, 1,
        )  # fmt: skip
    else:
        rope_forward(
            K_X, K_W, K_COS, K_SIN, K_Y,
            k_rows, k_eps, k_middle_rows, k_inner_rows, k_outer, k_middle, k_inner,
            k_table_outer, k_table_middle, k_table_inner,
            None, None, None, None, None,
            WIDTH, HALF, SECOND, OFFSET, ROUNDS, ALIGN, ROWS, BLOCK, REST_BLOCK, PERSISTENT, BROADCAST_WEIGHT, UNSIGNED,
            INTERLEAVED, 1,
        )  # fmt: skip
