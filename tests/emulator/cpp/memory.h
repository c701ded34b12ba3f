// Turns a kernel's addresses into the host's, with every check on the way.
#pragma once

#include <cstring>

#include "machine.h"

enum Space { kGeneric, kGlobal, kShared, kClusterShared, kLocal, kParam };
enum Access { kRead, kWrite };

// Where a space lies among the generic addresses. Global addresses are the host's own.
constexpr uint64_t window_of(Space space) {
  return space <= kGlobal ? 0 : uint64_t(0x70 + (space == kClusterShared ? kShared : space)) << 56;
}

inline Space space_of(uint64_t generic) {
  for (Space space : {kClusterShared, kLocal, kParam})
    if (generic >> 56 == window_of(space) >> 56) return space;
  return kGlobal;
}

inline uint64_t address_in(Warp& warp, int lane, const Operand& operand) {
  warp.lane = lane;
  return warp[operand.registers[0]][lane] + operand.offset;
}

inline void check_alignment(const char* space, uint64_t address, int bytes) {
  if (address & (bytes - 1)) fault("misaligned %s address: %#lx is no multiple of %d", space, address, bytes);
}

inline const char* verb_of(Access access) { return access == kRead ? "read" : "write"; }

// Before griddepcontrol.wait, only what no unfinished kernel writes may be touched, or a load must say that
// it races.
inline void note_access(Warp& warp, Tensor& tensor, uint64_t offset, uint64_t bytes, Access access) {
  const Call& call = warp.grid->call;
  const bool is_early =
      !warp.block->cluster->has_previous_kernel_ended && !(warp.is_racing && access == kRead);
  for (uint64_t i = 0; is_early && i < bytes; ++i) {
    const int writer = tensor.writers.empty() ? 0 : tensor.writers[offset + i];
    if (writer == 0 && tensor.is_settled) continue;
    if (writer >= call.first_unfinished && writer != call.launch)
      fault("global %s before griddepcontrol.wait, of memory that an earlier kernel may still write",
            verb_of(access));
  }
  if (access == kRead || tensor.bytes > kLargestFollowed) return;
  tensor.writers.resize(tensor.bytes);
  memset(&tensor.writers[offset], call.launch, bytes);
}

inline uint8_t* global_at(Warp& warp, uint64_t address, uint64_t bytes, Access access) {
  const char* verb = verb_of(access);
  const Range* nearest = nullptr;
  const auto distance = [&](const Range& range) {
    return address < range.start ? range.start - address : address + bytes - range.start - range.bytes;
  };
  for (Tensor& range : warp.grid->call.tensors) {
    if (address - range.start < range.bytes && bytes <= range.start + range.bytes - address)
      return note_access(warp, range, address - range.start, bytes, access),
             reinterpret_cast<uint8_t*>(address);
    if (!nearest || distance(range) < distance(*nearest)) nearest = &range;
  }
  if (!nearest) fault("global %s out of bounds: the call has no tensors", verb);
  fault("global %s out of bounds: %lu bytes at %#lx, which is offset %ld of the nearest tensor, of %lu bytes",
        verb, bytes, address, int64_t(address - nearest->start), nearest->bytes);
}

// A checked place in a block's shared memory.
struct SharedPlace {
  Block* block;
  uint32_t offset;

  uint8_t* data() const { return block->shared.data() + offset; }
  WordState* begin() const { return block->words.data() + offset / 4; }
};

inline SharedPlace place_in(Block& block, uint32_t offset, uint32_t bytes) {
  if (block.live_warps == 0)
    fault("block %u of the cluster has exited, and its shared memory is gone", block.rank);
  if (offset < kReservedShared || uint64_t(offset) + bytes > block.shared.size())
    fault("shared access out of bounds: %u bytes at offset %d, of %zu", bytes, int(offset - kReservedShared),
          block.shared.size() - kReservedShared);
  return {&block, offset};
}

inline SharedPlace shared_place(Warp& warp, Space space, uint32_t address, uint32_t bytes, int alignment) {
  check_alignment("shared", address, alignment);
  const uint32_t rank = address >> kRankShift;
  std::vector<Block>& blocks = warp.block->cluster->blocks;
  if (rank >= blocks.size() || (space == kShared && rank != warp.block->rank))
    fault("shared access out of bounds: %#x is not in this %s", address,
          space == kShared ? "block" : "cluster");
  return place_in(blocks[rank], address & ((1 << kRankShift) - 1), bytes);
}

inline void check_unused(const Grid& grid, SharedPlace place, const WordState& word, Access access) {
  if (!word.writers && !(access == kWrite && word.readers)) return;
  fault("shared memory at offset %u is %s while still being %s by %s", place.offset - kReservedShared,
        access == kRead ? "read" : "overwritten", word.writers ? "written" : "read",
        grid.place_of(word.user).c_str());
}

// Two writes are no race here, since they often write the same.
inline void check_order(Warp& warp, SharedPlace place, const WordState& word, int bytes, Access access) {
  const auto check = [&](const Visit& visit) {
    if (!(visit.bytes & bytes) || warp.clock.follows(visit)) return;
    const int warps = warp.block->warps.size();
    fault("race: no barrier orders this %s of shared memory at offset %u after warp %d of rank %d, in %s",
          verb_of(access), place.offset - kReservedShared, visit.warp % warps, visit.warp / warps,
          warp.grid->place_of(visit.pc).c_str());
  };
  access == kRead ? check(word.write) : (check(word.reads[0]), check(word.reads[1]));
}

inline void note_visit(Warp& warp, WordState& word, int bytes, Access access) {
  const int own = warp.index_in_cluster;
  if (access == kRead && word.reads[0].warp != own) word.reads[1] = word.reads[0];
  (access == kRead ? word.reads[0] : word.write) = {uint16_t(own), uint16_t(bytes), warp.clock.times[own],
                                                    warp.pc};
}

// An asynchronous operation holds its shared memory from its start until a wait has shown its end.
inline void hold(Warp& warp, SharedPlace place, int bytes, Access access) {
  for (WordState *word = place.begin(), *end = word + bytes / 4; word < end; ++word) {
    check_unused(*warp.grid, place, *word, access);
    if (access == kRead && word->fences == place.block->fences)
      fault("shared memory at offset %u was written by a thread, and no fence.proxy.async has followed",
            place.offset - kReservedShared);
    check_order(warp, place, *word, 15, access);
    if (access == kWrite) word->fences = 0, word->write = {};
    ++(access == kRead ? word->readers : word->writers);
    word->user = warp.pc;
  }
}

inline void release(SharedPlace place, int bytes, Access access) {
  for (WordState *word = place.begin(), *end = word + bytes / 4; word < end; ++word)
    --(access == kRead ? word->readers : word->writers);
}

// An access by a thread itself, which must be aligned to its size.
inline uint8_t* memory_at(Warp& warp, int lane, Space space, uint64_t address, int bytes, Access access) {
  if (space == kGeneric) address -= window_of(space = space_of(address));
  if (access == kWrite && space == kParam) fault("a kernel's parameters cannot be written");
  if (space == kGlobal)
    return check_alignment("global", address, bytes), global_at(warp, address, bytes, access);
  if (space == kShared || space == kClusterShared) {
    const SharedPlace place = shared_place(warp, space, address, bytes, bytes);
    const int touched = bytes >= 4 ? 15 : ((1 << bytes) - 1) << address % 4;
    if (Handover& handover = warp.block->cluster->by_atomics; warp.is_racing)
      warp.arrive_at(handover), warp.clock.learn(handover.gathered);
    for (WordState *word = place.begin(), *end = word + (bytes + 3) / 4; word < end; ++word) {
      check_unused(*warp.grid, place, *word, access);
      if (access == kWrite) word->fences = place.block->fences;
      if (!warp.is_racing)
        check_order(warp, place, *word, touched, access), note_visit(warp, *word, touched, access);
    }
    return place.data();
  }
  const char* name = space == kLocal ? "local" : "parameter";
  const uint64_t size = space == kLocal ? warp.local.size() / 32 : warp.grid->parameters.size();
  check_alignment(name, address, bytes);
  if (address >= size || address + bytes > size)
    fault("%s access out of bounds: %d bytes at offset %ld, of %lu", name, bytes, int64_t(address), size);
  return (space == kLocal ? warp.local.data() + lane * size : warp.grid->parameters.data()) + address;
}
