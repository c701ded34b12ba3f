"""Estimates the time of each native GEMM configuration from its tile and the GPU's facts.

A call pays for its start and its epilogues, and for the slowest of what feeds its main loop: the SMs, L2 and
DRAM. No constant belongs to one configuration, so a new tile needs no new fit. See docs/cost-model.md.

Everything works on arrays, with a row for each row count and a column for each configuration.
"""

from typing import NamedTuple

import numpy as np

from fused_vendor.backends.native.gemm_configs import (
    BLOCK_K,
    ROW_BYTES,
    SCHEDULES,
    STREAMING,
    TILED,
    depth_of,
    moves_by_threads,
    straddles_lines,
)
from fused_vendor.core.problems.gemm import GemmProblem

# As in cpp/native_fused/gemm/.
MMA_ROWS = 64
BAND_ROWS = 2048
BYTES_BESIDE_STAGES = 17 * 1024
# Clusters of more than two blocks leave gaps when they are packed: 132 SMs hold 120 blocks.
LARGE_CLUSTER_FILL = 120 / 132
# Limits overlap, though not perfectly, so they combine as a norm. These are the whole orders that fit best.
TILED_OVERLAP = 3
STREAMING_OVERLAP = 2


class Constants(NamedTuple):
    """Fitted to H100 timings by `python -m benchmarks.cost_model.fit`. Times are in µs, and rates per µs.

    A rate is what its resource would reach if nothing else held it up, so it lies above the data sheet's.
    """

    # Decode on 8192×8192 weights reads 3.1e6, with its start and epilogue counted in.
    dram_bytes: float = 3.67e6
    # What all SMs together can receive. Multicast saves little of this time: each SM still gets its copy.
    l2_bytes: float = 1.52e7
    # What one SM can receive, and so what a few streaming blocks are bound by.
    sm_load_bytes: float = 1.35e5
    # With few SMs at work, a step of a 128×128 tile takes 0.28 µs, which is 7.6e6.
    sm_flops: float = 8.75e6
    # Every 64 rows of a tile read all its weights again, which binds narrow tiles.
    sm_shared_bytes: float = 3.68e5
    # A stage is refilled only after it is used, so a large tile with few stages waits for its loads.
    load_latency: float = 1.27
    # The clock falls as more SMs work. With L2's share, a 128×128 tile's step grows from 0.28 to 0.42 µs.
    busy_slowdown: float = 0.218
    # For each row beyond the weights that TMA fills with zeros, which is slower than loading a real one.
    padded_row: float = 5.76e-5
    # If K is no multiple of 64, each 128 bytes of a row lie in two cache lines. That costs L2 time for each
    # byte read, and the block that asks for it time for each row. Multicast saves both.
    second_line: float = 3.78e-8
    straddling_row: float = 0.00102
    # The extra DRAM time when several blocks fetch the same weights, each at its own moment.
    refetch_share: float = 0.141

    # The shortest calls take about 2.2 µs in all. A cluster's blocks must first meet at a barrier.
    start: float = 1.56
    cluster_start: float = 0.533
    # The tensor cores drain and refill between a block's tiles.
    next_tile: float = 0.435
    # With over half of the SMs taken, only some blocks of the next launch find room to start early and
    # prefetch. That costs a fixed time, and a share of the DRAM time.
    crowded_start: float = 0.44
    crowded_share: float = 0.178

    # The tiled epilogue's time for 128×128 results, and what each of its options adds.
    epilogue: float = 0.863
    activation: float = 0.795
    residual: float = 0.287
    thread_stores: float = 0.77
    thread_loads: float = 0.788
    # The extra share when a cluster is one tile wide. With a GELU and a residual, 4096×4096×4096 is 6%
    # slower on 128×256 tiles in 2×1 clusters than on 256×128 in 1×2, and with no epilogue they tie.
    narrow_store_share: float = 0.0273
    # How much longer an epilogue takes for one warpgroup than for two, and beside a main loop than alone.
    lone_group: float = 1.37
    beside_main_loop: float = 1.77
    # The share of a hidden epilogue's time by which it slows the main loop.
    pingpong_exposed_share: float = 0.0285

    # The streaming epilogue's time for 64×64 results, and what each further split of K adds to the sum.
    streaming_epilogue: float = 1.38
    split: float = 0.232
    # Streaming blocks are not persistent, so each further round of them starts with an empty pipeline.
    next_round: float = 0.635
    # At 16×2048×2048, 96 blocks take 4.8 µs, and 128, of which some must share an SM, take 7.1 µs.
    shared_sm: float = 0.559
    # What a byte costs extra if its row straddles cache lines.
    streaming_straddle: float = 0.311
    # The share of an uneven last round's idle time in which DRAM idles too.
    imbalance_share: float = 0.257

    # At the power limit a stall is partly repaid as a higher clock, so only this share of the time counts,
    sustained_share: float = 0.901
    # and energy costs time: for a byte read from L2, a byte that enters an SM, and a µs of epilogue.
    l2_byte_energy: float = 3.11e-8
    sm_byte_energy: float = 1e-9
    epilogue_energy: float = 0.65


class Layer(NamedTuple):
    """All that an estimate reads from a problem, but for its row count."""

    sm_count: int
    l2_bytes: int
    shared_bytes: int
    n: int
    k: int
    weights: int
    out_itemsize: int
    has_activation: bool
    has_residual: bool
    moves_by_threads: bool
    straddles_lines: bool

    @classmethod
    def of(cls, problem: GemmProblem) -> "Layer":
        device = problem.device
        return cls(
            device.sm_count,
            device.l2_bytes,
            device.shared_bytes,
            problem.n,
            depth_of(problem),
            1 + problem.gated,
            problem.out.dtype.itemsize,
            problem.activation is not None,
            problem.residual is not None,
            moves_by_threads(problem),
            straddles_lines(problem),
        )


TILE_M, TILE_N, CLUSTER_M, CLUSTER_N, TEAMS, GROUPS_PER_TEAM = np.array(
    [(each.tile_m, each.tile_n, each.cluster_m, each.cluster_n, *SCHEDULES[each.schedule]) for each in TILED],
    dtype=float,
).T
CLUSTER_SIZE = CLUSTER_M * CLUSTER_N
TOKENS, WEIGHT_ROWS, SPLITS = np.array(
    [(each.tokens, each.weight_rows, each.splits) for each in STREAMING], dtype=float
).T


def reaches_power_limit(m: np.ndarray | int, n: int, k: int) -> np.ndarray:
    return np.logical_and(m >= 512, m >= 4e9 / np.maximum(1, n * k))


def resident_blocks(layer: Layer, cluster_size: np.ndarray) -> np.ndarray:
    """How many blocks run at once, at one to an SM."""
    return np.round(layer.sm_count * np.where(cluster_size > 2, LARGE_CLUSTER_FILL, 1))


def tiled_grid(layer: Layer, m: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The output's height and width, counted in clusters."""
    return np.ceil(m / (TILE_M * CLUSTER_M)), np.ceil(layer.n * layer.weights / (TILE_N * CLUSTER_N))


def streaming_blocks(layer: Layer, m: np.ndarray) -> np.ndarray:
    return np.ceil(m / TOKENS) * np.ceil(layer.n * layer.weights / WEIGHT_ROWS) * SPLITS


def _weight_share_of_l2(layer: Layer) -> float:
    """L2 has two halves, and what SMs on both sides read is kept in each."""
    return 2 * layer.n * layer.k * layer.weights / (layer.l2_bytes / 2)


def _dram_microseconds(layer: Layer, m: np.ndarray, constants: Constants) -> np.ndarray:
    # Weights that L2 cannot keep are read again for each band of rows.
    passes = np.where(_weight_share_of_l2(layer) > 1, np.ceil(m / BAND_ROWS), 1)
    inputs = 2 * layer.k * (m + passes * layer.n * layer.weights)
    outputs = m * layer.n * layer.out_itemsize * (1 + layer.has_residual)
    return (inputs + outputs) / constants.dram_bytes


def _overlapped(order: int, *times: np.ndarray) -> np.ndarray:
    return np.power(sum(time**order for time in times), 1 / order)


def _tile_epilogue(layer: Layer, constants: Constants) -> np.ndarray:
    square = (
        constants.epilogue
        + constants.activation * layer.has_activation
        + constants.residual * layer.has_residual
        + (constants.thread_stores + constants.thread_loads * layer.has_residual) * layer.moves_by_threads
    )
    squares = TILE_M * TILE_N / layer.weights / 128**2
    return square * squares * (1 + constants.narrow_store_share * (CLUSTER_N == 1))


def _tile_step(busy: np.ndarray, constants: Constants) -> np.ndarray:
    """One SM's time for one step of K, if its loads are there. `busy` is the share of SMs that work."""
    multiplying = 2 * TILE_M * TILE_N * BLOCK_K / constants.sm_flops
    written, read = TILE_M + TILE_N, TILE_M / MMA_ROWS * (MMA_ROWS + TILE_N)
    moving = (written + read) * ROW_BYTES / constants.sm_shared_bytes
    return np.maximum(multiplying * (1 + constants.busy_slowdown * busy**2), moving)


def tiled_microseconds(
    layer: Layer, m: np.ndarray, is_sustained: np.ndarray | bool, constants: Constants
) -> np.ndarray:
    """`is_sustained` says which rows to estimate at the power limit."""
    high, wide = tiled_grid(layer, m)
    tiles, steps, columns = high * wide * CLUSTER_SIZE, np.ceil(layer.k / BLOCK_K), layer.n * layer.weights
    rounds = np.ceil(tiles / resident_blocks(layer, CLUSTER_SIZE))
    busy = tiles / rounds / layer.sm_count
    crowding = np.where(busy > 0.5, 2 * (1 - busy), 0)

    # A cluster reads an operand from L2 once, and each of its blocks receives it.
    x_read, weight_read = steps * ROW_BYTES * m * wide, steps * ROW_BYTES * columns * high
    received = x_read * CLUSTER_N + weight_read * CLUSTER_M
    second_lines = (x_read + weight_read) * layer.straddles_lines
    padding = (wide * TILE_N * CLUSTER_N - columns) * high
    l2 = received / constants.l2_bytes + second_lines * constants.second_line
    l2 += steps * padding * constants.padded_row
    rows_asked = np.minimum(m, TILE_M) / CLUSTER_N + TILE_N / CLUSTER_M
    asking = rounds * steps * rows_asked * constants.straddling_row * layer.straddles_lines

    stage_bytes = (TILE_M + TILE_N) * ROW_BYTES
    stages = np.maximum(1, (layer.shared_bytes - BYTES_BESIDE_STAGES) // stage_bytes)
    dram_factor = 1 + constants.crowded_share * crowding + constants.refetch_share * (high > 1)
    main_loop = _overlapped(
        TILED_OVERLAP,
        np.maximum(rounds * steps * _tile_step(busy, constants), l2),
        asking,
        rounds * steps * constants.load_latency / stages,
        _dram_microseconds(layer, m, constants) * dram_factor,
    )

    epilogue = _tile_epilogue(layer, constants)
    by_team = epilogue * np.where(GROUPS_PER_TEAM == 1, constants.lone_group, 1)
    # If an epilogue outlasts the other team's main loop, the tensor cores wait for half of the excess.
    excess = np.maximum(0, by_team * constants.beside_main_loop - main_loop / rounds) / 2
    between = np.where(TEAMS > 1, epilogue * constants.pingpong_exposed_share + excess, epilogue)
    ends = by_team + (rounds - 1) * (between + constants.next_tile)
    start = (
        constants.start + constants.cluster_start * (CLUSTER_SIZE > 1) + constants.crowded_start * crowding
    )
    brief = start + main_loop + ends

    # Small weights stay near the SMs that use them, so reading them again costs little energy.
    far_reads = x_read + weight_read * np.minimum(1, _weight_share_of_l2(layer)) + second_lines
    energy = (
        far_reads * constants.l2_byte_energy
        + tiles * steps * stage_bytes * constants.sm_byte_energy
        + tiles / layer.sm_count * epilogue * constants.epilogue_energy
    )
    return np.where(is_sustained, constants.sustained_share * brief + energy, brief)


def streaming_microseconds(layer: Layer, m: np.ndarray, constants: Constants) -> np.ndarray:
    blocks, steps = streaming_blocks(layer, m), np.ceil(layer.k / (BLOCK_K * SPLITS))
    # Large clusters that would fit exactly are measured to share SMs already.
    load = blocks / (resident_blocks(layer, SPLITS) - (SPLITS > 2))
    on_busiest_sm = np.ceil(load)
    # As in streaming_kernel.cuh.
    is_crowded = (SPLITS == 1) & (load > 0.5) & (load <= 1)
    rounds = np.ceil(load / np.where((SPLITS > 1) | is_crowded, 2, 1))

    row_bytes = ROW_BYTES * (1 + constants.streaming_straddle * layer.straddles_lines)
    block_bytes = steps * (np.minimum(m, TOKENS) + WEIGHT_ROWS) * row_bytes
    dram_factor = (
        1
        + constants.crowded_share * is_crowded
        + constants.refetch_share * (m > TOKENS)
        + constants.imbalance_share * (on_busiest_sm / load - 1) * (load > 1)
    )
    main_loop = _overlapped(
        STREAMING_OVERLAP,
        on_busiest_sm * block_bytes / constants.sm_load_bytes,
        blocks * block_bytes / constants.l2_bytes,
        _dram_microseconds(layer, m, constants) * dram_factor,
    )

    # A cluster's blocks share the epilogue, yet each stores all its partial sums: 8 splits halve the time.
    squares = np.minimum(m, TOKENS) * WEIGHT_ROWS / layer.weights / 64**2
    epilogues = rounds * squares * constants.streaming_epilogue / np.cbrt(SPLITS)
    splitting = (SPLITS - 1) * constants.split + constants.shared_sm * ((SPLITS > 1) & (load > 1))
    return constants.start + (rounds - 1) * constants.next_round + main_loop + epilogues + splitting
