// The state of a running grid: its clusters, blocks and warps, and the transfers in flight.
#pragma once

#include <memory>

#include "call.h"
#include "clocks.h"

using Row = uint64_t[32];  // a register, in every lane
constexpr Mask kAllLanes = ~0u;
constexpr uint8_t kPoison = 0xff;  // NaN in every float type, and -1
// As on the hardware, a block's shared memory starts after a reserved part, and the top byte of an address
// is the block's rank in its cluster.
constexpr uint32_t kReservedShared = 1024, kRankShift = 24;

// for (int lane : Lanes{mask})
struct Lanes {
  Mask mask;
  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  int operator*() const { return __builtin_ctz(mask); }
  void operator++() { mask &= mask - 1; }
  bool operator!=(Lanes other) const { return mask != other.mask; }
};

struct Block;
struct Cluster;
struct Grid;

// Lanes of a warp that are at the same instruction.
struct Strand {
  int pc;
  Mask lanes;
  bool is_parked = false;  // until the warp's next turn
};

// Up to 16 bytes of a copy, of which the first `inside` lie in the tensor.
struct Piece {
  uint8_t* global;
  uint32_t shared;
  uint8_t bytes, inside;
};

struct ThreadCopy {
  Piece piece;
  uint32_t group;
};

struct BulkStore {
  int lane;
  uint32_t group;
  std::vector<Piece> pieces;
  std::vector<uint8_t> data;  // 16 bytes for each piece, once they have been read
};

struct Product {
  uint32_t group;
  std::vector<uint32_t> pieces;  // the offsets of 16 bytes each that it reads
};

// The groups of products that must end before a register may be used again, and before it may be changed.
struct Claim {
  uint32_t as_sum, as_operand;
};

struct Thread {
  std::vector<ThreadCopy> copies;
  size_t landed_copies = 0, announced_copies = 0;  // the latter are counted on an mbarrier
  uint32_t copy_groups = 0, store_groups = 0, cluster_phase = 0;
  bool has_arrived_in_cluster = false;
};

struct Warp {
  Grid* grid;
  Block* block;
  int index, index_in_cluster;
  Row* registers;
  Mask alive;
  std::vector<Strand> strands;  // in the order of their pc
  std::vector<uint8_t> local;
  Thread threads[32];
  std::vector<BulkStore> stores;
  Clock clock;
  bool is_racing = false;  // whether the running instruction says that it may meet another warp's

  std::vector<Product> products;
  std::vector<Claim> claims;
  uint32_t committed_groups = 0, ended_groups = 0, latest_group = 0;

  int pc = 0, lane = -1;       // what is running, for messages
  int64_t barrier_phase = -1;  // of the named barrier that it waits at
  int polled_pc = -1;          // the latest poll that failed, and its mbarrier, for messages
  uint32_t awaited_mbarrier = 0;
  enum { kRunning, kDelayed, kReleased } delay = kRunning;
  int register_count = 0, polls = 0, slowness = 0;
  uint64_t steps = 0, changes_seen = 0;

  Row& operator[](int reg) { return registers[reg]; }

  void arrive_at(Handover& handover) {
    handover.gathered.learn(clock);
    ++clock.times[index_in_cluster];
  }
};

struct Mbarrier {
  int expected, pending, bytes = 0;
  uint32_t phase = 0;
  bool is_awaited = false;
  Handover handover;
};

struct NamedBarrier {
  int arrived = 0, expected = 0;  // in threads; none expected means the whole block
  int64_t phase = 0;
  int votes = 0, voters = 0, last_votes = 0, last_voters = 0;
  Handover handover;
};

// What is under way at four bytes of shared memory.
struct WordState {
  uint16_t readers, writers;
  int user;               // the pc of the latest of them
  uint32_t fences;        // the block's count when a thread last wrote here
  Visit write, reads[2];  // by threads: the latest, and those of the latest two warps
};

struct Block {
  Cluster* cluster;
  uint32_t id[3], id_in_cluster[3], rank;
  std::vector<uint8_t> shared;
  std::vector<WordState> words;
  std::map<uint32_t, Mbarrier> mbarriers;
  NamedBarrier barriers[16];
  std::vector<Warp> warps;
  int live_warps = 0, free_registers = 0;
  uint32_t fences = 1;
  bool has_let_next_kernel_start = false;
};

struct Cluster {
  uint32_t id[3];
  std::vector<Block> blocks;
  int live_threads = 0, arrived = 0;
  uint32_t phase = 0;
  Handover handover, by_atomics;
  bool has_previous_kernel_ended = false, awaits_previous_kernel = false;
};

// An asynchronous operation that ends on an mbarrier.
struct Transfer {
  Warp* warp;
  int pc;
  Mbarrier* barrier;
  std::function<void()> land;
};

struct Launch {
  uint32_t blocks[3], threads[3], cluster[3] = {1, 1, 1};
  int shared_bytes = 0;
  bool is_dependent = false, is_cooperative = false;

  int block_threads() const { return threads[0] * threads[1] * threads[2]; }
  int cluster_blocks() const { return cluster[0] * cluster[1] * cluster[2]; }
};

struct Grid : Launch {
  Call& call;
  const Schedule schedule;
  const Kernel* kernel;
  std::vector<uint8_t> parameters;
  std::vector<Transfer> transfers;
  uint64_t changes = 0;  // counts all that another warp could notice
  // Whether some block holds the next kernel back until the previous one has ended.
  bool keeps_order = false;

  std::string place_of(int pc) const { return kernel->module->place_of(kernel->code[pc]); }

  uint64_t random(uint64_t bound) {
    call.seed = call.seed * 6364136223846793005 + 1442695040888963407;
    return (call.seed >> 33) % bound;
  }

  bool lands_at_once() { return schedule == kEarly || (schedule == kRandom && random(4) == 0); }

  void start(Warp& warp, Mbarrier& barrier, std::function<void()> land) {
    ++changes;
    lands_at_once() ? land() : transfers.push_back({&warp, warp.pc, &barrier, std::move(land)});
  }
};

// For an instruction that may be part of a loop which waits for another warp.
inline Outcome after_poll(Warp& warp) {
  if (warp.changes_seen != warp.grid->changes) warp.changes_seen = warp.grid->changes, warp.polls = 0;
  return ++warp.polls > 64 ? kPolled : kNext;
}

// For a wait on the warp's own asynchronous work: whether that goes on, until no other warp can.
inline bool is_delayed(Warp& warp) {
  if (warp.delay == Warp::kRunning && !warp.grid->lands_at_once()) warp.delay = Warp::kDelayed;
  if (warp.delay == Warp::kReleased) warp.delay = Warp::kRunning;
  return warp.delay == Warp::kDelayed;
}

// An operand that all lanes must agree on.
inline uint64_t uniform(Warp& warp, Mask lanes, int reg, uint64_t bits = 0xffffffff) {
  const uint64_t value = warp[reg][*Lanes{lanes}] & bits;
  for (int lane : Lanes{lanes})
    if ((warp[reg][lane] & bits) != value) fault("the lanes of a warp disagree on an operand");
  return value;
}

// By griddepcontrol.launch_dependents, or by exiting.
inline void let_next_kernel_start(Grid& grid, Block& block) {
  grid.keeps_order |= !block.has_let_next_kernel_start && block.cluster->has_previous_kernel_ended;
  block.has_let_next_kernel_start = true;
}
