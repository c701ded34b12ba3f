// The parts of a tiled matrix product, a @ b.T, that GEMMs and convolutions share.
//
// A work-group computes TILE_M x TILE_N results, and each of its work-items keeps ITEM_M x ITEM_N of them in
// registers. The operands arrive in slices, TILE_K deep. A slice is fetched into registers as quads, or runs
// of four elements, while the one before it is multiplied. Then it is staged in local memory, as fp32 and
// with K outermost. There are two such stages, so one barrier for each slice is enough.

#define ACROSS (TILE_N / ITEM_N)
#define DOWN (TILE_M / ITEM_M)
#define ITEMS (ACROSS * DOWN)
#define PACKS (ITEM_N / PACK)
#define QUADS(rows) ((rows) * TILE_K / 4 / ITEMS)
// The extra pack moves the lines of a stage to different banks.
#define PITCH(rows) ((rows) + PACK)
#define STAGE(rows) (TILE_K * PITCH(rows))
// The error of one long fp32 sum grows with its length. So sums start afresh after this much of K.
#define SPAN_K 256

// A quad keeps its bits until it is staged: converting it at once would wait for the load.
#if IS_HALF
typedef ushort Element;
typedef ushort4 Quad;
INLINE float4 widened(Quad quad) { return vload_half4(0, (const half*)&quad); }
#else
typedef float Element;
typedef float4 Quad;
INLINE float4 widened(Quad quad) { return quad; }
#endif

typedef struct {
  int batch, row, col;
} Tile;

INLINE Tile own_tile(int m, int n) {
  const int across = (n + TILE_N - 1) / TILE_N, down = (m + TILE_M - 1) / TILE_M, group = get_group_id(0);
  const Tile tile = {group / across / down, group / across % down * TILE_M, group % across * TILE_N};
  return tile;
}

// The (row, k) within a slice at which this work-item's quad starts. Quads run the way that memory does.
INLINE uint2 quad_place(int quad, int rows, bool along_k) {
  const uint i = (uint)get_local_id(0) % ITEMS + quad * ITEMS;
  if (along_k) return (uint2)(i / (TILE_K / 4), i % (TILE_K / 4) * 4);
  return (uint2)(i % (rows / 4) * 4, i / (rows / 4));
}

// The first `count` elements, and zeros for the rest.
INLINE Quad gather(global const Element* data, uint at, uint step, int count) {
  Quad quad = 0;
  if (count > 0) quad.x = data[at];
  if (count > 1) quad.y = data[at + step];
  if (count > 2) quad.z = data[at + 2 * step];
  if (count > 3) quad.w = data[at + 3 * step];
  return quad;
}

INLINE void stage_slice(local float* stage, const Quad* quads, int rows, bool along_k) {
  UNROLLED for (int i = 0; i < QUADS(rows); ++i) {
    const uint2 place = quad_place(i, rows, along_k);
    const float4 values = widened(quads[i]);
    local float* first = stage + place.y * PITCH(rows) + place.x;
    if (along_k) {
      first[0] = values.x;
      first[PITCH(rows)] = values.y;
      first[2 * PITCH(rows)] = values.z;
      first[3 * PITCH(rows)] = values.w;
    } else {
      *(local float4*)first = values;
    }
  }
}

// A work-item has runs of 4 rows and of PACK columns, spread evenly over the tile. Two neighbours share their
// columns and every second one its rows, which halves the passes that a GPU's wide local loads take.
INLINE int item_row(int i) {
  const uint item = get_local_id(0);
  return (i / 4 * DOWN + item / (2 * ACROSS) * 2 + item % 2) * 4 + i % 4;
}

INLINE int item_col(int pack) { return (pack * ACROSS + (uint)get_local_id(0) / 2 % ACROSS) * PACK; }

INLINE void multiply_slice(Pack* sums, local const float* a, local const float* b) {
  a += item_row(0);
  b += item_col(0);
  UNROLLED for (int k = 0; k < TILE_K; ++k) {
    Pack right[PACKS];
    ALWAYS_UNROLLED for (int j = 0; j < PACKS; ++j) {
      right[j] = *(local const Pack*)(b + k * PITCH(TILE_N) + j * ACROSS * PACK);
    }
    ALWAYS_UNROLLED for (int i = 0; i < ITEM_M; i += 4) {
      const float4 left = *(local const float4*)(a + k * PITCH(TILE_M) + i * DOWN);
      ALWAYS_UNROLLED for (int j = 0; j < PACKS; ++j) {
        sums[i * PACKS + j] += left.x * right[j];
        sums[(i + 1) * PACKS + j] += left.y * right[j];
        sums[(i + 2) * PACKS + j] += left.z * right[j];
        sums[(i + 3) * PACKS + j] += left.w * right[j];
      }
    }
  }
}

// The kernel that includes this file says what it reads, and how it fetches the slices that start at `k`.
typedef struct Source Source;
INLINE void fetch_slices(Quad* a, Quad* b, const Source* source, int k);

// `stages` has room for two slices of each operand.
#define STAGES (2 * STAGE(TILE_M) + 2 * STAGE(TILE_N))

INLINE void compute_tile(const Source* source, Tile tile, int m, int n, int depth, local float* stages,
                         EPILOGUE_PARAMETERS) {
  Pack sums[ITEM_M * PACKS];
  // The totals are seldom touched. Being volatile, they stay in memory and leave the registers to the sums.
  volatile Pack totals[ITEM_M * PACKS];
  UNROLLED for (int i = 0; i < ITEM_M * PACKS; ++i) totals[i] = sums[i] = 0.0f;

  Quad a[QUADS(TILE_M)], b[QUADS(TILE_N)];
  fetch_slices(a, b, source, 0);
  for (int k = 0; k < depth;) {
    local float* a_stage = stages + (k / TILE_K & 1) * (STAGES / 2);
    local float* b_stage = a_stage + STAGE(TILE_M);
    stage_slice(a_stage, a, TILE_M, A_ALONG_K);
    stage_slice(b_stage, b, TILE_N, B_ALONG_K);
    barrier(CLK_LOCAL_MEM_FENCE);
    k += TILE_K;
    if (k < depth) fetch_slices(a, b, source, k);
    multiply_slice(sums, a_stage, b_stage);
    if (k % SPAN_K == 0 || k >= depth) {
      UNROLLED for (int i = 0; i < ITEM_M * PACKS; ++i) {
        totals[i] += sums[i];
        sums[i] = 0.0f;
      }
    }
  }

  _Pragma("unroll 1") for (int i = 0; i < ITEM_M * PACKS; ++i) {
    const int row = tile.row + item_row(i / PACKS), col = tile.col + item_col(i % PACKS);
    if (row < m && col < n) finish(totals[i], tile.batch * m + row, col, n - col, EPILOGUE_ARGUMENTS);
  }
}
