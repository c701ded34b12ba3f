"""A mixture of experts: two grouped products, and each token's weighted sum.

moe_grouping.py explains pairs, rows and tiles. `experts_up` gathers its tokens as it loads them, and writes
the hidden rows: in sorted order if TMA is to read them, and otherwise by pair. `experts_down` turns them into
a row for each pair. `sum_experts` adds a token's rows in the order of its choices, so no sum depends on
timing. `down_and_sum` does the work of those two, for a token that shares its experts with no other.

A weight is a TMA descriptor, or a pointer with strides for (expert, row, column). An FP8 weight is widened as
it is read, and has a scale with such strides, whose rows serve SCALE_ROWS of its own and whose columns 128.
A 4-bit weight has a FORMAT, and may also have zero points and an order of its `columns`.
"""

import triton
import triton.language as tl

from fused_vendor.triton_kernels.activations import activate
from fused_vendor.triton_kernels.four_bit import add_four_bit_step, load_of_rows
from fused_vendor.triton_kernels.fp8 import from_fp8
from fused_vendor.triton_kernels.gemm import accumulate, load_block, no_sums, store_block
from fused_vendor.triton_kernels.moe_grouping import find_tile
from fused_vendor.triton_kernels.rows import follow_previous_kernel


@triton.jit
def load_step(matrix, starts, inside, stride, depth, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """BLOCK_K columns of the rows that start at these offsets."""
    cols = depth + tl.arange(0, BLOCK_K)
    mask = inside[:, None]
    if K % BLOCK_K != 0:
        mask &= (cols < K)[None, :]
    return tl.load(matrix + starts[:, None] + cols.to(tl.int64)[None, :] * stride, mask, 0.0)


@triton.jit
def load_scales(scale, strides, expert, rows, depth, inside, SCALE_ROWS: tl.constexpr):
    offsets = expert.to(tl.int64) * strides[0] + (rows // SCALE_ROWS).to(tl.int64) * strides[1]
    return tl.load(scale + offsets + tl.cast(depth // 128, tl.int64) * strides[2], inside, 0).to(tl.float32)


@triton.jit
def four_bit_sums(
    x, x_stride, x_starts, has_token, weight, scale, zeros, columns, strides, expert, rows, has_row,
    K: tl.constexpr, BLOCK_K: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Each expert may have an order of its own, so x is put in that order here."""
    sums = tl.zeros((rows.shape[0], x_starts.shape[0]), tl.float32)
    for depth in tl.range(0, K, BLOCK_K, loop_unroll_factor=STEPS):
        if columns is None:
            inputs = load_step(x, x_starts, has_token, x_stride, depth, K, BLOCK_K)
        else:
            places = depth + tl.arange(0, BLOCK_K)
            cols = load_of_rows(columns, strides[3], expert, tl.zeros_like(places), places < K, places)
            inside = has_token[:, None] & ((places < K) & (cols >= 0) & (cols < K))[None, :]
            inputs = tl.load(x + x_starts[:, None] + cols.to(tl.int64)[None, :] * x_stride, inside, 0.0)
        sums = add_four_bit_step(
            sums, inputs, weight, scale, zeros, strides, expert, rows, has_row, depth,
            FORMAT, K, GROUP, BLOCK_K,
        )  # fmt: skip
    return sums.T


@triton.jit
def expert_product(
    x, x_strides, x_rows, first_row, weight, weight_strides, scale, scale_strides, zeros, columns,
    other_strides, expert, col, N: tl.constexpr, K: tl.constexpr, PARTS: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SCALE_ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Those of `x_rows` that are not -1, times an expert's weight, which is PARTS matrices [N, K].

    The sums hold BLOCK_N columns of each part, side by side. One wide product reads x from shared memory
    once, where a gate's and an up-projection's would read it twice.
    """
    BLOCK_M: tl.constexpr = x_rows.shape[0]
    j = tl.arange(0, PARTS * BLOCK_N)
    weight_rows = j // BLOCK_N * N + col + j % BLOCK_N
    has_row = (col + j % BLOCK_N < N) | (N % BLOCK_N == 0)
    x_starts = x_rows.to(tl.int64) * x_strides[0]
    if FORMAT is not None:
        sums = four_bit_sums(
            x, x_strides[1], x_starts, x_rows >= 0, weight, scale, zeros, columns,
            (weight_strides, scale_strides, other_strides[0], other_strides[1]), expert, weight_rows, has_row,
            K, BLOCK_K, FORMAT, GROUP, STEPS,
        )  # fmt: skip
    else:
        weight_starts = expert.to(tl.int64) * weight_strides[0] + weight_rows.to(tl.int64) * weight_strides[1]
        sums, dropped = no_sums(BLOCK_M, PARTS * BLOCK_N)
        for depth in range(0, K, BLOCK_K):
            if isinstance(x, tl.tensor):
                inputs = load_step(x, x_starts, x_rows >= 0, x_strides[1], depth, K, BLOCK_K)
            else:
                inputs = x.load([first_row, depth])  # rows past the tile's last give sums that are not kept
            if isinstance(weight, tl.tensor):
                weights = load_step(weight, weight_starts, has_row, weight_strides[2], depth, K, BLOCK_K)
            else:
                weights = weight.load([expert, 0, col, depth]).reshape(PARTS * BLOCK_N, BLOCK_K)
            if scale is None:
                sums, dropped = accumulate(sums, dropped, inputs, weights.T, PRECISION)
            else:
                scales = load_scales(scale, scale_strides, expert, weight_rows, depth, has_row, SCALE_ROWS)
                widened = from_fp8(weights, inputs.dtype, HAS_FP8)
                sums += tl.dot(inputs, widened.T, input_precision=PRECISION) * scales[None, :]
    return sums


@triton.jit
def store_rows_at(matrix, rows, col, values, WIDTH: tl.constexpr):
    """Into a dense matrix. A row of -1 is left out."""
    cols = col + tl.arange(0, values.shape[1])
    inside = (rows >= 0)[:, None] & (cols < WIDTH)[None, :]
    tl.store(matrix + rows.to(tl.int64)[:, None] * WIDTH + cols, values.to(matrix.dtype.element_ty), inside)


@triton.jit
def add_expert_bias(sums, bias, strides, expert, rows, inside):
    """`rows` are the weight's, one for each column of the sums."""
    if bias is not None:
        offsets = expert.to(tl.int64) * strides[0] + rows.to(tl.int64) * strides[1]
        sums += tl.load(bias + offsets, inside, 0).to(tl.float32)[None, :]
    return sums


@triton.jit
def experts_up(
    x, gate_up, scale, zeros, columns, bias, input_weights, expert_ids, order, tiles, hidden,
    x_strides, weight_strides, scale_strides, other_strides, bias_strides, share_strides, id_strides,
    pair_count, limit, up_offset, SCALE_ROWS: tl.constexpr, HAS_FP8: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, STEPS: tl.constexpr, INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr,
    ACTIVATION: tl.constexpr, PRECISION: tl.constexpr, PRECISE: tl.constexpr, PTX: tl.constexpr,
    ALL_PAIRS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    SORTED: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = (INNER + BLOCK_N - 1) // BLOCK_N
    follow_previous_kernel(DEPENDENT)
    expert, row, column_tile, pairs = find_tile(
        expert_ids, order, tiles, id_strides, pair_count, EXPERTS, TOP_K, ALL_PAIRS, COLUMN_TILES, BLOCK_M
    )
    if expert < 0:
        return
    col, tokens = column_tile * BLOCK_N, tl.where(pairs >= 0, pairs // TOP_K, -1)
    # Interleaved rows are read as one matrix that is twice as tall.
    SPREAD: tl.constexpr = 2 if INTERLEAVED else 1
    sums = expert_product(
        x, x_strides, tokens, row, gate_up, weight_strides, scale, scale_strides, zeros, columns,
        other_strides, expert, 2 * col if INTERLEAVED else col, SPREAD * INNER, WIDTH, 2 // SPREAD,
        PRECISION, SPREAD * BLOCK_N, BLOCK_K, SCALE_ROWS, HAS_FP8, FORMAT, GROUP, STEPS,
    )  # fmt: skip
    if input_weights is not None:
        offsets = tokens.to(tl.int64) * share_strides[0] + (pairs % TOP_K).to(tl.int64) * share_strides[1]
        sums *= tl.load(input_weights + offsets, pairs >= 0, 0).to(tl.float32)[:, None]
    if INTERLEAVED:
        gate, up = sums.reshape(BLOCK_M, BLOCK_N, 2).split()
    else:
        gate, up = sums.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
    if bias is not None:
        cols = col + tl.arange(0, BLOCK_N)
        gate = add_expert_bias(gate, bias, bias_strides, expert, SPREAD * cols, cols < INNER)
        up_rows = 2 * cols + 1 if INTERLEAVED else INNER + cols
        up = add_expert_bias(up, bias, bias_strides, expert, up_rows, cols < INNER)
    if limit is not None:  # NaN stays NaN
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    if up_offset is not None:
        up += up_offset
    rows = tl.where(pairs >= 0, row + tl.arange(0, BLOCK_M), -1) if SORTED else pairs
    store_rows_at(hidden, rows, col, activate(gate, ACTIVATION, PRECISE, PTX) * up, INNER)


@triton.jit
def experts_down(
    hidden, down, scale, zeros, columns, bias, expert_ids, order, tiles, pair_rows,
    weight_strides, scale_strides, other_strides, bias_strides, id_strides, pair_count,
    SCALE_ROWS: tl.constexpr, HAS_FP8: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr,
    STEPS: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, INNER: tl.constexpr,
    PRECISION: tl.constexpr, ALL_PAIRS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    follow_previous_kernel(DEPENDENT)
    expert, row, column_tile, pairs = find_tile(
        expert_ids, order, tiles, id_strides, pair_count, EXPERTS, TOP_K, ALL_PAIRS, COLUMN_TILES, BLOCK_M
    )
    if expert < 0:
        return
    col = column_tile * BLOCK_N
    sums = expert_product(
        hidden, (INNER, 1), pairs, row, down, weight_strides, scale, scale_strides, zeros, columns,
        other_strides, expert, col, WIDTH, INNER, 1, PRECISION, BLOCK_N, BLOCK_K, SCALE_ROWS, HAS_FP8,
        FORMAT, GROUP, STEPS,
    )  # fmt: skip
    if bias is not None:
        cols = col + tl.arange(0, BLOCK_N)
        sums = add_expert_bias(sums, bias, bias_strides, expert, cols, cols < WIDTH)
    store_rows_at(pair_rows, pairs, col, sums, WIDTH)


@triton.jit
def store_result(total, residual, residual_strides, out, token, col, token_count, WIDTH: tl.constexpr):
    if residual is not None:
        ROWS: tl.constexpr = total.shape[0]
        addend = load_block(residual, residual_strides, token, col, token_count, WIDTH, ROWS, total.shape[1])
        total += addend.to(tl.float32)
    store_block(out, (WIDTH, 1), token, col, token_count, WIDTH, total)


@triton.jit
def load_choices(
    expert_ids, id_strides, expert_weights, strides, tokens, choices, inside, EXPERTS: tl.constexpr
):
    """The ids, which of them name an expert, and the router's weights for those, unless x has had them."""
    ids = tl.load(expert_ids + tokens * id_strides[0] + choices * id_strides[1], inside, -1)
    is_chosen = (ids >= 0) & (ids < EXPERTS)
    if expert_weights is None:
        shares = is_chosen
    else:
        shares = tl.load(expert_weights + tokens * strides[0] + choices * strides[1], is_chosen, 0)
    return ids, is_chosen, shares.to(tl.float32)


@triton.jit
def sum_experts(
    pair_rows, expert_ids, expert_weights, residual, out, id_strides, share_strides, residual_strides,
    token_count, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLS: tl.constexpr, CHOICES: tl.constexpr, DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A pair with no expert has a row that nothing wrote. Neither that nor its weight is read."""
    COLUMN_TILES: tl.constexpr = (WIDTH + COLS - 1) // COLS
    token, col = tl.program_id(0) // COLUMN_TILES * ROWS, tl.program_id(0) % COLUMN_TILES * COLS
    tokens, cols = (token + tl.arange(0, ROWS)).to(tl.int64)[:, None], col + tl.arange(0, COLS)[None, :]
    follow_previous_kernel(DEPENDENT)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=CHOICES):
        _, is_chosen, shares = load_choices(
            expert_ids,
            id_strides,
            expert_weights,
            share_strides,
            tokens,
            choice,
            tokens < token_count,
            EXPERTS,
        )
        if pair_rows is None:  # the experts have no hidden features
            total += shares * 0.0
        else:
            pointers = pair_rows + (tokens * TOP_K + choice) * WIDTH + cols
            total += shares * tl.load(pointers, is_chosen & (cols < WIDTH), 0).to(tl.float32)
    store_result(total, residual, residual_strides, out, token, col, token_count, WIDTH)


@triton.jit
def down_and_sum(
    hidden, down, scale, bias, expert_ids, expert_weights, residual, out, weight_strides, scale_strides,
    bias_strides, id_strides, share_strides, residual_strides, token_count, SCALE_ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
    INNER: tl.constexpr, COLS: tl.constexpr, CHOICES: tl.constexpr, BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
):  # fmt: skip
    """A few columns of one token's result. With one row, tensor cores would gain nothing over plain sums.

    A block is [column, choice, depth], so the loads from all of a token's experts are in flight together.
    """
    COLUMN_TILES: tl.constexpr = (WIDTH + COLS - 1) // COLS
    token, col = (tl.program_id(0) // COLUMN_TILES).to(tl.int64), tl.program_id(0) % COLUMN_TILES * COLS
    cols = (col + tl.arange(0, COLS)).to(tl.int64)[:, None, None]
    follow_previous_kernel(DEPENDENT)
    sums = tl.zeros((COLS, BLOCK_K), tl.float32)
    for first in range(0, TOP_K, CHOICES):
        choices = (first + tl.arange(0, CHOICES)).to(tl.int64)[None, :, None]
        ids, is_chosen, shares = load_choices(
            expert_ids, id_strides, expert_weights, share_strides, token, choices, choices < TOP_K, EXPERTS
        )
        weight_rows = down + ids.to(tl.int64) * weight_strides[0] + cols * weight_strides[1]
        # Loaded in the weights' shape, the hidden values reach the threads that need them.
        hidden_rows = tl.broadcast_to(hidden + (token * TOP_K + choices) * INNER, weight_rows.shape)
        if bias is not None:
            pointers = bias + ids.to(tl.int64) * bias_strides[0] + cols * bias_strides[1]
            biases = tl.sum(tl.load(pointers, is_chosen & (cols < WIDTH), 0).to(tl.float32) * shares, 1)
            sums += tl.where(tl.arange(0, BLOCK_K)[None, :] == 0, biases, 0.0)
        for start in range(0, INNER, BLOCK_K):
            depths = start + tl.arange(0, BLOCK_K)[None, None, :]
            inside = is_chosen & (cols < WIDTH) & (depths < INNER)
            weights = tl.load(weight_rows + depths.to(tl.int64) * weight_strides[2], inside, 0.0)
            if scale is None:
                weights = weights.to(tl.float32)
            else:
                scales = load_scales(
                    scale, scale_strides, ids, cols, start, is_chosen & (cols < WIDTH), SCALE_ROWS
                )
                weights = from_fp8(weights, tl.float32, HAS_FP8) * scales
            sums += tl.sum(weights * tl.load(hidden_rows + depths, inside, 0).to(tl.float32) * shares, 1)
    store_result(tl.sum(sums, 1)[None, :], residual, residual_strides, out, token, col, token_count, WIDTH)
