"""Faults of fused rotations and linears, and of fusions of losses, attention, quantised weights and experts.

Each case compares the backend with eager; compare.py has the rules.
"""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.compare import BACKEND, BF16, DEVICE, F32, FP8, INF, NAN, build, check, rand

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("as_users_run")]

sdpa = F.scaled_dot_product_attention


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def draw(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape).to(DEVICE, dtype)


def matrix(rows, columns, dtype=BF16):
    return rand(rows, columns, dtype=dtype, scale=columns**-0.5)


def rms(x, w=None, eps=1e-6):
    wide = x.float()
    unit = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)
    return unit if w is None else w * unit


def rotate(x, cos, sin):
    low, high = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-high, low), dim=-1) * sin


def head_inputs(tokens=40, vocabulary=192, dtype=BF16):
    """Hidden states, an output matrix and labels, the first and every fifth of them ignored."""
    labels = draw(0, vocabulary, tokens)
    labels[::5] = -100
    return rand(tokens, 64, dtype=dtype), matrix(vocabulary, 64, dtype), labels


def attend(q, k, v, allowed, fill=-INF, scale=0.125):
    scores = (q @ k.transpose(-2, -1) * scale).masked_fill(~allowed, fill)
    return scores.float().softmax(-1).to(v.dtype) @ v


def spread(kv, times):
    batch, heads, slots, width = kv.shape
    return kv[:, :, None].expand(batch, heads, times, slots, width).reshape(batch, heads * times, slots, width)


def slots(count):
    return torch.arange(count, device=DEVICE)


def step_inputs(batch=2, heads=4, kv_heads=2, length=128, dtype=BF16):
    """One token's q, k and v, then the two caches."""
    new = [rand(batch, n, 1, 64, dtype=dtype) for n in (heads, kv_heads, kv_heads)]
    return *new, rand(batch, kv_heads, length, 64, dtype=dtype), rand(batch, kv_heads, length, 64, dtype=dtype)


# Rotations


@pytest.mark.fuses
def test_rope_tables_for_each_row_then_shared():
    """Tables are read as if every batch row shared them, or as if each had its own; their halves differ."""

    def fn(q, w, cos, sin):
        return rotate(rms(q, w).transpose(1, 2), cos.unsqueeze(1), sin.unsqueeze(1))

    compiled = build(fn)
    for rows, tokens in ((3, 3), (1, 3), (3, 1)):
        tables = rand(rows, tokens, 64), rand(rows, tokens, 64)
        check(fn, rand(3, 3, 3, 64), rand(64), *tables, grad=(0, 1), compiled=compiled)


@pytest.mark.fuses
def test_partial_rope_from_a_packed_table():
    """The whole head is rotated, or the table is read past the rotated width."""

    def fn(q, k, wq, wk, table, positions):
        cos, sin = table[positions].unsqueeze(1).chunk(2, dim=-1)

        def turn(x):
            a, b, rest = x.split([8, 8, 48], dim=-1)
            return torch.cat((a * cos - b * sin, b * cos + a * sin, rest), dim=-1)

        return turn(rms(q, wq)), turn(rms(k, wk))

    heads = rand(3, 4, 64, dtype=BF16), rand(3, 2, 64, dtype=BF16)
    check(fn, *heads, rand(64, dtype=BF16), rand(64, dtype=BF16), rand(20, 16, dtype=BF16), ints(19, 0, 7))


# Linears and their epilogues


@pytest.mark.fuses(only_forced=True)
def test_gated_mlp_backward_taken_twice():
    """The first backward stores its results in the saved products, so the second is wrong."""

    def fn(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    compiled = build(fn)

    def after_one_backward(*args):
        y = compiled(*args)
        torch.autograd.grad(y, args, torch.ones_like(y), retain_graph=True)
        return y

    weights = matrix(128, 64, F32), matrix(128, 64, F32), matrix(64, 128, F32)
    with torch._functorch.config.patch(donated_buffer=False):
        check(fn, rand(24, 64), *weights, grad=True, compiled=after_one_backward)


@pytest.mark.fuses(only_forced=True)
def test_adapter_beside_a_frozen_linear_with_bias():
    """The frozen layer's bias, the adapter's scale or the adapter itself is lost ahead of the activation."""

    def fn(x, w, bias, a, b, up):
        with torch.autocast(DEVICE, dtype=BF16):
            gate = F.linear(x, w, bias) + F.linear(F.linear(x, a), b) * 0.5
            return F.silu(gate) * F.linear(x, up), F.linear(x, up, bias) + F.linear(F.linear(x, a * 0.5), b)

    adapter = matrix(64, 64, F32), matrix(128, 64, F32)
    check(fn, rand(40, 64, dtype=BF16), matrix(128, 64), rand(128, dtype=BF16), *adapter, matrix(128, 64), grad=(3, 4))


@pytest.mark.fuses
def test_few_rows_with_padded_weights_and_strided_operands():
    """A decode kernel assumes dense operands, drops the bias, or writes past a ragged last tile."""

    def fn(hidden, gain, w, bias, v):
        last = rms(hidden[:, -1], gain)
        return F.linear(last, w, bias), F.linear(last, v)

    padded = torch.full((70, 256), NAN, dtype=BF16, device=DEVICE)
    padded[:, :192] = matrix(70, 192)
    bias, every_other = rand(140, dtype=BF16)[1::2], matrix(128, 192)[::2]
    check(fn, rand(3, 5, 192, dtype=BF16), rand(192, dtype=BF16), padded[:, :192], bias, every_other)


@pytest.mark.parametrize("rows", [2, 24])
@pytest.mark.fuses(only_forced=True)
def test_each_gelu_keeps_its_kind_and_its_half(rows):
    """The erf and tanh forms are swapped, or the activation lands on the wrong half."""

    def fn(x, w, v):
        a, b = F.linear(x, w).chunk(2, dim=-1)
        c, d = F.linear(x, v).chunk(2, dim=-1)
        return a * F.gelu(b), F.gelu(c, approximate="tanh") * d

    check(fn, rand(rows, 64, scale=2), matrix(128, 64, F32), matrix(128, 64, F32))


@pytest.mark.parametrize("rows", [4, 64])
@pytest.mark.fuses(only_forced=True)
def test_residual_is_the_input_the_weight_or_a_view(rows):
    """A GEMM accumulates into memory that it is still reading, or that another view still shows."""

    def fn(x, w):
        h, g, wide = x * 2, w * 2, torch.cat((x, -x))
        return h + F.linear(h, w), g[:rows] + F.linear(x, g), wide[rows:] + F.linear(-x, w), wide * 2

    check(fn, rand(rows, 64), matrix(64, 64, F32))


@pytest.mark.fuses
def test_weight_merged_between_two_decode_linears():
    """A kernel that starts early reads a weight before the update ahead of it has landed."""

    def fn(x, gain, first, second, delta):
        h = x + F.linear(rms(x, gain), first)
        second.add_(delta)
        return F.linear(rms(h, gain), second)

    def as_parameters(x, *weights):
        return compiled(x, *(torch.nn.Parameter(w, requires_grad=False) for w in weights))

    compiled = build(fn)
    for _ in range(2):
        check(fn, rand(1, 128), rand(128), *(matrix(128, 128, F32) for _ in range(3)), compiled=as_parameters)


# Norms and quantisers


@pytest.mark.fuses
def test_layer_norm_of_constant_and_huge_rows():
    """A constant row gives a negative variance, or a sum of finite values overflows."""
    x = rand(6, 192)
    x[1], x[2], x[4] = 1234.0, x[2] * 1e17, x[4] * 1e-25
    check(lambda x, w, b: F.layer_norm(x, (192,), w, b), x, rand(192), rand(192))


@pytest.mark.fuses
def test_fp8_groups_of_zeros_and_of_nan():
    """A group of zeros gets a scale of zero despite the floor, or a NaN is dropped from a scale."""

    def fn(x, w):
        groups = rms(x, w).float().unflatten(-1, (-1, 64))
        scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448.0
        return (groups / scale).clamp(-448.0, 448.0).to(FP8).flatten(-2), scale

    x, w = rand(8, 256, dtype=BF16), rand(256, dtype=BF16)
    x[2], x[5, 64:128], w[200] = 0, 0, NAN
    check(fn, x, w)


# Caches and split graphs


@pytest.mark.fuses
def test_own_inductor_pass_is_changed_over_a_warm_cache():
    """A user's pass is dropped by the backend, or the graph from its earlier version comes back."""

    class Swap(CustomGraphPass):
        def __init__(self, name):
            self.name = name

        def __call__(self, graph):
            for node in graph.find_nodes(op="call_function", target=torch.ops.aten.atan.default):
                node.target = getattr(torch.ops.aten, self.name).default

        def uuid(self):
            return self.name

    def program(last):
        return lambda x, w: (rms(x, w), last(x))

    for name in ("tanh", "neg"):
        torch.compiler.reset()
        compiled = build(program(torch.atan), options={"post_grad_custom_post_pass": Swap(name)})
        check(program(getattr(torch, name)), rand(6, 64), rand(64), compiled=compiled)


@pytest.mark.fuses
def test_ddp_buckets_split_a_block_under_autocast():
    """A piece of a graph that DDP has split gets other strides or dtypes than the piece before it gave."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.gate, self.up, self.down = (torch.nn.Linear(512, 512) for _ in range(4))
            self.head, self.norm = torch.nn.RMSNorm(64, 1e-6), torch.nn.LayerNorm(512)

        def forward(self, x, cos, sin):
            with torch.autocast(DEVICE, dtype=BF16):
                q = rotate(self.head(self.q(x).float().unflatten(-1, (8, 64))).transpose(1, 2), cos, sin)
                h = self.norm(x + q.transpose(1, 2).flatten(-2))
                return self.down(F.silu(self.gate(h)) * self.up(h)), q

    def results(call, module, args):
        y, q = call(*args)
        module.zero_grad()
        (y.float().square().sum() + q.square().sum()).backward()
        return [y, q, *(p.grad.clone() for p in module.parameters())]

    def on_one_rank(state, bucket):
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    model = Block().to(DEVICE)
    twin = copy.deepcopy(model)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, init_sync=False)
        wrapped.register_comm_hook(None, on_one_rank)
        compiled = torch.compile(wrapped, backend=BACKEND)
        for tokens in (12, 20):
            args = rand(2, tokens, 512), rand(tokens, 64), rand(tokens, 64)
            for got, want in zip(results(compiled, model, args), results(twin, twin, args)):
                assert (got.dtype, got.stride()) == (want.dtype, want.stride())
                assert (got - want).float().norm() <= 0.02 * want.float().norm()
    finally:
        dist.destroy_process_group()


# A linear with its cross-entropy


def test_loss_when_every_label_is_ignored():
    """Eager's mean is NaN with zero gradients, and its sum is zero; one compilation serves both batches."""

    def fn(h, w, labels):
        return F.cross_entropy(F.linear(h, w).float(), labels)

    compiled = build(fn)
    h, w, labels = head_inputs()
    for given in (labels, torch.full_like(labels, -100)):
        check(fn, h, w, given, grad=True, compiled=compiled)


def test_loss_for_each_token_with_its_own_upstream_gradient():
    """Gradients made during the forward are scaled by the first upstream value, for every token."""

    def fn(h, w, labels, bias):
        return F.cross_entropy(F.linear(h, w, bias).float(), labels, reduction="none")

    check(fn, *head_inputs(), rand(192, dtype=BF16), grad=True)


def test_loss_on_scaled_and_capped_logits():
    """The cap or its slope is lost, or an outer factor that differs from the divisor is taken for it."""

    def fn(h, w, labels):
        logits = F.linear(h, w).float() * 4
        return F.cross_entropy(torch.tanh(logits / 3.0) * 5.0, labels)

    check(fn, *head_inputs(), grad=True)


def test_logits_are_returned_beside_the_loss():
    """The logits are missing or overwritten by their gradient, or what arrives through them is dropped."""

    def fn(h, w, labels):
        logits = F.linear(h, w)
        return F.cross_entropy(logits, labels), logits, logits.argmax(-1)

    check(fn, *head_inputs(dtype=F32), grad=True)


def test_output_matrix_gradient_over_many_tokens():
    """dW is summed in 16 bits from chunk to chunk, so late chunks are rounded away."""

    def fn(h, w, labels):
        return F.cross_entropy(F.linear(h, w).float(), labels)

    tokens = 2**17
    check(fn, rand(tokens, 64, dtype=BF16, scale=0.3) + 1, matrix(64, 64) * 0.3, draw(0, 2, tokens), grad=(1,))


# Decode attention


def test_decode_with_nan_in_unwritten_slots():
    """The program keeps unwritten slots out of both products; a kernel multiplies them by a weight of zero."""

    def fn(q, k, v, keys, values, position):
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        written = slots(128) <= position
        return attend(q, spread(keys, 2), spread(torch.where(written[:, None], values, 0), 2), written)

    q, k, v, keys, values = step_inputs()
    keys[:, :, 37:], values[:, :, 37:] = NAN, NAN
    check(fn, q, k, v, keys, values, ints(37))


def test_decode_with_left_padding_and_a_row_that_sees_nothing():
    """Whole blocks of masked slots ahead of the first live one give NaN; an empty row gives zeros in eager."""

    def fn(q, k, v, keys, values, position, real):
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        allowed = (real & (slots(256) <= position))[:, None, None]
        return sdpa(q, spread(keys, 2), spread(values, 2), attn_mask=allowed)

    real = slots(256) >= ints(0, 199, 256)[:, None]
    real[0, 50:60] = False
    check(fn, *step_inputs(3, length=256), ints(200), real)


def test_sliding_cache_as_it_fills_up():
    """The cache rolls one step early or late, or the roll reads slots that it has already moved."""

    def fn(q, k, v, keys, values, position):
        order, last = (slots(64) + (position >= 64).long()) % 64, position.clamp(max=63)
        keys.copy_(keys[:, :, order].index_copy(2, last, k))
        values.copy_(values[:, :, order].index_copy(2, last, v))
        return sdpa(q, spread(keys, 2), spread(values, 2), attn_mask=(slots(64) <= position)[None])

    compiled = build(fn)
    for position in (62, 63, 64, 200):
        check(fn, *step_inputs(length=64), ints(position), compiled=compiled)


def test_decode_with_sinks_and_capped_scores():
    """A sink is dropped, scaled, capped or counted once for each split; the cap is put after the mask."""

    def fn(q, k, v, keys, values, position, sinks):
        keys.index_copy_(2, position, k)
        values.index_copy_(2, position, v)
        scores = torch.tanh(q @ spread(keys, 2).mT * 0.5 / 2.0) * 2.0
        scores = scores.masked_fill(slots(512) > position, -INF)
        weights = torch.cat((scores, sinks.view(1, 4, 1, 1).expand(2, -1, -1, -1)), dim=-1).softmax(-1)
        return weights[..., :-1] @ spread(values, 2)

    check(fn, *step_inputs(length=512, dtype=F32), ints(400), ints(7.0, 5.0, -3.0, 9.0))


# Attention and masks written out


def test_written_out_attention_with_its_own_scale():
    """The default scale replaces the program's."""

    def fn(q, k, v, mask):
        return torch.softmax(q @ k.transpose(-2, -1) / 3.0 + mask, dim=-1) @ v

    check(fn, *(rand(2, 2, 16, 64, dtype=BF16) for _ in range(3)), rand(1, 1, 16, 16, dtype=BF16))


def test_lookalike_attention_with_keys_permuted_otherwise():
    """Keys laid out by token are brought round in one permute, which is taken for a swap of the last two axes."""

    def fn(q, k, v):
        return (q @ k.permute(0, 2, 3, 1) * 0.125).softmax(-1) @ v

    check(fn, *(rand(1, 8, 8, 64, dtype=BF16) for _ in range(3)))


def test_lookalike_attention_normalised_over_the_queries():
    """A softmax over another axis is taken for one over the keys."""

    def fn(q, k, v):
        return (q @ k.mT / 8.0).softmax(-2) @ v

    check(fn, *(rand(2, 2, 16, 64, dtype=BF16) for _ in range(3)))


def test_written_out_attention_with_rows_masked_by_infinity():
    """A softmax over nothing is NaN in eager; fused attention gives zeros there."""

    def fn(q, k, v, mask):
        return torch.softmax(q @ k.transpose(-2, -1) / 8.0 + mask, dim=-1) @ v

    mask = torch.zeros(2, 1, 16, 16, dtype=BF16, device=DEVICE)
    mask[1, :, :3] = -INF
    check(fn, *(rand(2, 2, 16, 64, dtype=BF16) for _ in range(3)), mask)


def test_causal_mask_aligned_to_the_last_key():
    """A causal mask over a longer past becomes is_causal, which aligns to the first key."""

    def fn(q, k, v):
        queries, keys = q.shape[2], k.shape[2]
        return sdpa(q, k, v, attn_mask=slots(keys) <= slots(queries)[:, None] + (keys - queries))

    compiled = build(fn, dynamic=True)
    for queries, keys in ((24, 24), (5, 24)):
        q, k, v = (rand(2, 3, n, 64, dtype=BF16) for n in (queries, keys, keys))
        check(fn, q, k, v, compiled=compiled)


def test_learned_bias_and_returned_attention_weights():
    """The bias gets no gradient, or one not summed over the batch; the weights are returned too."""

    def fn(q, k, v, table):
        bias = table[(slots(16) - slots(16)[:, None]).clamp(-4, 3) + 4].permute(2, 0, 1)
        weights = (q @ k.mT + bias).softmax(-1)
        return weights @ v, weights

    check(fn, *(rand(3, 2, 16, 64, scale=0.4) for _ in range(3)), rand(8, 2), grad=True)


# Modulation


@pytest.mark.fuses(only_forced=True)
def test_modulation_for_each_sample_then_each_token():
    """Scale and shift, cut from one tensor, are read by the wrong row or stride, or summed over the batch."""

    def fn(x, branch, modulation):
        shift, scale, gate = modulation.chunk(3, dim=-1)
        x = x + gate * branch
        return F.layer_norm(x, (128,), eps=1e-6) * (1 + scale) + shift, x

    compiled = build(fn)
    for shape in ((4, 1, 384), (4, 4, 384), (1, 1, 384)):
        check(fn, rand(4, 4, 128), rand(4, 4, 128), rand(*shape), grad=True, compiled=compiled)


# Quantised weights


@pytest.mark.parametrize("rows", [1, 24])
@pytest.mark.fuses(only_forced=True)
def test_int4_weights_with_group_scales_and_zero_points(rows):
    """Groups take the first one's scale, the nibbles swap, or a zero point of 0 or 15 wraps round."""

    def fn(x, packed, zeros, scales, residual):
        codes = torch.stack((packed & 15, packed >> 4), dim=-1).view(64, 4, 64)
        w = (codes.to(x.dtype) - zeros[..., None].to(x.dtype)) * scales[..., None]
        return residual + F.linear(x, w.view(64, 256))

    zeros = draw(0, 16, 64, 4, dtype=torch.uint8)
    zeros[::3, 1], zeros[1::3, 2] = 0, 15
    packed, scales = draw(0, 256, 64, 128, dtype=torch.uint8), rand(64, 4, dtype=BF16, scale=0.01)
    check(fn, rand(rows, 256, dtype=BF16), packed, zeros, scales, rand(rows, 64, dtype=BF16))


# Experts


def test_expert_that_gets_no_tokens():
    """An idle expert's gradient is left unwritten, or its NaN weights leak into other experts' tokens."""

    def fn(x, logits, gate_up, down):
        weights, chosen = logits.softmax(-1).topk(2, dim=-1)
        gate, up = torch.einsum("td,tkfd->tkf", x, gate_up[chosen]).chunk(2, dim=-1)
        each = torch.einsum("tkf,tkdf->tkd", F.silu(gate) * up, down[chosen])
        return (each * weights[..., None]).sum(1)

    logits, gate_up, down = rand(6, 4), rand(4, 128, 64, scale=0.125), rand(4, 64, 64, scale=0.125)
    logits[:, 2], gate_up[2] = -9, NAN
    check(fn, rand(6, 64), logits, gate_up, down, grad=True)


def test_routing_with_and_without_renormalising():
    """Weights are renormalised unasked, or over the tokens when there is one expert for each."""

    def fn(logits):
        probabilities = logits.float().softmax(-1)
        one, several = probabilities.topk(1, dim=-1).values, probabilities.topk(4, dim=-1).values
        return several, several / several.sum(-1, keepdim=True), one / one.norm(1, dim=-1, keepdim=True), one * 1

    check(fn, rand(12, 64))
