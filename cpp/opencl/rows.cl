// What the kernels that reduce along a row share.
//
// A team of TEAM work-items takes one row, and a work-group of ITEMS holds one or more teams. The team reads
// its row in chunks, of which each work-item keeps PACKS packs in registers. A row of one chunk is read once.
// A wider one is read again to be written, backwards, so that it starts with what is still in the cache.

#define CHUNK (TEAM * PACKS * PACK)
#define RELAYS (TEAM < 16 ? TEAM : 16)

INLINE int team_rank(void) { return (uint)get_local_id(0) % TEAM; }

// It may lie past the last row. Such a team must still reach every barrier.
INLINE int team_row(void) { return get_group_id(0) * (ITEMS / TEAM) + (uint)get_local_id(0) / TEAM; }

INLINE int column_of(int chunk_start, int pack) { return chunk_start + (pack * TEAM + team_rank()) * PACK; }

// Past the row's end it gives the last pack again, since a branch would keep the loads from overlapping.
INLINE int clamped_offset(Layout layout, int col, int width) {
  return column_offset(layout, min(col, width - PACK));
}

INLINE int last_chunk_start(int width) { return (width - 1) / CHUNK * CHUNK; }

INLINE float combined(float a, float b, bool takes_max) { return takes_max ? fmax(a, b) : a + b; }

INLINE float over_lanes(Pack pack, bool takes_max) {
  Lanes lanes = {pack};
  UNROLLED for (int i = 1; i < PACK; ++i) lanes.each[0] = combined(lanes.each[0], lanes.each[i], takes_max);
  return lanes.each[0];
}

// Room for one reduction.
typedef struct {
  float2 given[ITEMS], relayed[ITEMS / TEAM * RELAYS];
} Exchange;

INLINE float2 combined_pairs(float2 a, float2 b, bool takes_max) { return takes_max ? fmax(a, b) : a + b; }

// The sum or the maximum over the team, with the same bits for all. It takes two barriers where a tree would
// take up to ten: a few relays each combine a share of the values, and then everyone combines the relays'.
INLINE float2 over_team(float2 value, local Exchange* exchange, bool takes_max) {
  const uint item = get_local_id(0);
  local float2* relayed = exchange->relayed + item / TEAM * RELAYS;
  if (TEAM > RELAYS) {
    exchange->given[item] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  if (team_rank() < RELAYS) {
    for (int i = RELAYS; i < TEAM; i += RELAYS)
      value = combined_pairs(value, exchange->given[item + i], takes_max);
    relayed[team_rank()] = value;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  value = relayed[0];
  UNROLLED for (int i = 1; i < RELAYS; ++i) value = combined_pairs(value, relayed[i], takes_max);
  return value;
}
