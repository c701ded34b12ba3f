// A batch of matrix products a @ b.T with an epilogue: linear, matmul and bmm.

#include "opencl/operands.cl"

#include "opencl/activations.cl"
#include "opencl/epilogue.cl"
#include "opencl/tiles.cl"

// The rows of one operand that a tile needs.
typedef struct {
  global const Element* data;
  uint start, row_stride, k_stride;
  int rows_left;
  bool has_whole_quads;  // all of them aligned, contiguous and within its rows
} Panel;

struct Source {
  Panel a, b;
  int depth;
};

INLINE Panel panel_of(global const Element* data, Layout layout, int first, int rows_left, int rows,
                      bool along_k) {
  Panel panel = {data, row_start(layout, first), layout.strides[0], layout.step, rows_left};
  const uint within = along_k ? panel.k_stride : panel.row_stride;
  const uint between = along_k ? panel.row_stride : panel.k_stride;
  panel.has_whole_quads = within == 1 && (between | panel.start) % 4 == 0 && rows_left >= rows;
  return panel;
}

INLINE void fetch_panel(Quad* quads, Panel panel, int k, int k_left, int rows, bool along_k) {
  if (panel.has_whole_quads && k_left >= TILE_K) {
    UNROLLED for (int i = 0; i < QUADS(rows); ++i) {
      const uint2 place = quad_place(i, rows, along_k);
      const uint at =
          along_k ? place.x * panel.row_stride + place.y + k : place.x + (place.y + k) * panel.k_stride;
      quads[i] = *(global const Quad*)(panel.data + (panel.start + at));
    }
    return;
  }
  UNROLLED for (int i = 0; i < QUADS(rows); ++i) {
    const uint2 place = quad_place(i, rows, along_k);
    const int down = panel.rows_left - (int)place.x, deep = k_left - (int)place.y;
    const uint at = panel.start + place.x * panel.row_stride + (place.y + k) * panel.k_stride;
    quads[i] = along_k ? gather(panel.data, at, panel.k_stride, down > 0 ? deep : 0)
                       : gather(panel.data, at, panel.row_stride, deep > 0 ? down : 0);
  }
}

INLINE void fetch_slices(Quad* a, Quad* b, const Source* source, int k) {
  fetch_panel(a, source->a, k, source->depth - k, TILE_M, A_ALONG_K);
  fetch_panel(b, source->b, k, source->depth - k, TILE_N, B_ALONG_K);
}

// The rows of every layout count through the batch too.
kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1))) void gemm(global const Element* restrict a,
                                                                    Layout a_layout,
                                                                    global const Element* restrict b,
                                                                    Layout b_layout, EPILOGUE_PARAMETERS,
                                                                    int m, int n, int depth) {
  local Pack stages[STAGES / PACK];
  const Tile tile = own_tile(m, n);
  const Source source = {panel_of(a, a_layout, tile.batch * m + tile.row, m - tile.row, TILE_M, A_ALONG_K),
                         panel_of(b, b_layout, tile.batch * n + tile.col, n - tile.col, TILE_N, B_ALONG_K),
                         depth};
  compute_tile(&source, tile, m, n, depth, (local float*)stages, EPILOGUE_ARGUMENTS);
}
