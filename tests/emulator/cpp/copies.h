// Asynchronous copies: by threads, in bulk and by tensor maps. The schedule decides when they land.
#pragma once

#include "mbarriers.h"
#include "tensor_map.h"

inline void land(Block& block, const Piece& piece) {
  const SharedPlace place = {&block, piece.shared};
  memset(place.data(), 0, piece.bytes);
  if (piece.inside) memcpy(place.data(), piece.global, piece.inside);
  release(place, piece.bytes, kWrite);
}

// Lands a thread's copies in order, up to a count or a group.
inline void land_copies(Warp& w, Thread& thread, size_t count, uint32_t group = ~0u) {
  for (size_t& i = thread.landed_copies; i < count && thread.copies[i].group <= group; ++i)
    land(*w.block, thread.copies[i].piece);
}

// What lands at a thread's wait counts as written by it there, so other warps need a barrier after that.
inline void await_copies(Warp& w, Thread& thread, uint32_t group) {
  const size_t first = std::max(thread.landed_copies, thread.announced_copies);
  land_copies(w, thread, thread.copies.size(), group);
  for (size_t i = first; i < thread.landed_copies; ++i) {
    const Piece& piece = thread.copies[i].piece;
    for (int at = 0; at < piece.bytes; at += 4)
      note_visit(w, w.block->words[(piece.shared + at) / 4], 15, kWrite);
  }
}

inline Action decode_arrival_after_copies(Opcode& op, const Instruction& in) {
  const bool is_counted = op.take("noinc");
  return [=, &in, space = op.take_space()](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      Mbarrier& barrier = mbarrier_at(mbarrier_place(w, i, space, in.operands[0]));
      barrier.pending += !is_counted;
      w.threads[i].announced_copies = w.threads[i].copies.size();
      w.arrive_at(barrier.handover);
      w.grid->start(w, barrier, [&w, &barrier, i, count = w.threads[i].copies.size()] {
        land_copies(w, w.threads[i], count);
        count_on(barrier, 1, 0);
      });
    }
    return kYield;
  };
}

inline Action decode_thread_copy(Opcode& op, const Instruction& in) {
  if (op.take("mbarrier") && op.take("arrive")) return decode_arrival_after_copies(op, in);
  if (const int what = op.choose({"commit_group", "wait_all", "wait_group"}); what >= 0) {
    return [=, &in](Warp& w, Mask lanes) {
      if (what > 0 && is_delayed(w)) return kBlocked;
      for (int i : Lanes{lanes}) {
        Thread& thread = w.threads[i];
        thread.copy_groups += what < 2;
        const uint32_t left = what == 2 ? w[in.reg(0)][i] : 0;
        if (what > 0 && thread.copy_groups > left) await_copies(w, thread, thread.copy_groups - left);
      }
      return kNext;
    };
  }
  const bool has_size = in.operands.size() > 3u + op.take("L2::cache_hint");
  op.take_ordering(), op.take("global"), op.take_space();
  return [=, &in](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      const uint32_t bytes = w[in.reg(2)][i], given = has_size ? w[in.reg(3)][i] : bytes;
      const uint32_t inside = has_size && in.operands[3].is_predicate ? (given & 1 ? 0 : bytes) : given;
      const SharedPlace place = shared_place(w, kShared, address_in(w, i, in.operands[0]), bytes, bytes);
      const uint64_t source = address_in(w, i, in.operands[1]);
      if (inside > bytes) fault("a copy of %u bytes cannot read %u", bytes, inside);
      if (inside) check_alignment("global", source, bytes);
      const Piece piece = {inside ? global_at(w, source, inside, kRead) : nullptr, place.offset,
                           uint8_t(bytes), uint8_t(inside)};
      hold(w, place, bytes, kWrite);
      Thread& thread = w.threads[i];
      thread.copies.push_back({piece, thread.copy_groups + 1});
      if (w.grid->schedule == kEarly) land_copies(w, thread, thread.copies.size());
    }
    ++w.grid->changes;
    return kNext;
  };
}

inline std::vector<Piece> pieces_of_run(Warp& w, uint64_t global, uint32_t shared, uint32_t bytes,
                                        Access access) {
  if (bytes % 16 != 0) fault("a bulk copy of %u bytes is no multiple of 16", bytes);
  check_alignment("global", global, 16);
  uint8_t* data = bytes ? global_at(w, global, bytes, access) : nullptr;
  std::vector<Piece> pieces;
  for (uint32_t at = 0; at < bytes; at += 16) pieces.push_back({data + at, shared + at, 16, 16});
  return pieces;
}

// The pieces' sources are read when they land. `afterwards` may own them.
inline void start_load(
    Warp& w, Block& block, const std::vector<Piece>& pieces, uint32_t barrier_offset,
    std::function<void()> afterwards = [] {}) {
  for (const Piece& piece : pieces) hold(w, place_in(block, piece.shared, piece.bytes), piece.bytes, kWrite);
  w.grid->start(w, mbarrier_at(place_in(block, barrier_offset, 8)), [=, &block] {
    if (block.live_warps == 0)
      fault("block %u of the cluster exited while this copy to it was in flight", block.rank);
    int bytes = 0;
    for (const Piece& piece : pieces) land(block, piece), bytes += piece.bytes;
    count_on(mbarrier_at({&block, barrier_offset}), 0, -bytes);
    afterwards();
  });
}

inline void read_source(Warp& w, BulkStore& store) {
  if (!store.data.empty()) return;
  for (const Piece& piece : store.pieces) {
    const SharedPlace place = {w.block, piece.shared};
    store.data.insert(store.data.end(), place.data(), place.data() + 16);
    release(place, 16, kRead);
  }
}

inline void write_target(BulkStore& store) {
  for (size_t i = 0; i < store.pieces.size(); ++i)
    if (store.pieces[i].inside) memcpy(store.pieces[i].global, &store.data[16 * i], store.pieces[i].inside);
  store = {store.lane, store.group};
}

inline Action decode_store_wait(Opcode& op, const Instruction& in) {
  return [only_reads = op.take("read"), left = in.reg(0)](Warp& w, Mask lanes) {
    if (is_delayed(w)) return kBlocked;
    for (BulkStore& store : w.stores) {
      if (!(lanes >> store.lane & 1) ||
          store.group + w[left][store.lane] > w.threads[store.lane].store_groups)
        continue;
      read_source(w, store);
      if (!only_reads || w.grid->lands_at_once()) write_target(store);
    }
    ++w.grid->changes;
    return kNext;
  };
}

inline SharedPlace barrier_beside(Warp& w, int lane, SharedPlace target, const Operand& address) {
  const SharedPlace barrier = mbarrier_place(w, lane, kClusterShared, address);
  if (barrier.block != target.block) fault("a copy's mbarrier must be in the block that it writes to");
  return barrier;
}

inline Action decode_copy_between_blocks(const Instruction& in) {
  return [&in](Warp& w, Mask lanes) {
    for (int i : Lanes{lanes}) {
      const uint32_t bytes = w[in.reg(2)][i];
      if (bytes % 16 != 0) fault("a bulk copy of %u bytes is no multiple of 16", bytes);
      const SharedPlace to = shared_place(w, kClusterShared, address_in(w, i, in.operands[0]), bytes, 16);
      const SharedPlace from = shared_place(w, kShared, address_in(w, i, in.operands[1]), bytes, 16);
      std::vector<Piece> pieces;
      for (uint32_t at = 0; at < bytes; at += 16)
        pieces.push_back({from.data() + at, to.offset + at, 16, 16});
      hold(w, from, bytes, kRead);
      start_load(w, *to.block, pieces, barrier_beside(w, i, to, in.operands[3]).offset,
                 [=] { release(place_in(*from.block, from.offset, bytes), bytes, kRead); });
    }
    return kNext;
  };
}

inline Action decode_bulk_copy(Opcode& op, const Instruction& in) {
  if (op.take("prefetch")) return op.modifiers.clear(), do_nothing;
  if (op.take("wait_group")) return decode_store_wait(op, in);
  if (op.take("commit_group")) {
    return [](Warp& w, Mask lanes) {
      for (int i : Lanes{lanes}) ++w.threads[i].store_groups;
      return kNext;
    };
  }
  const bool has_map = op.take("tensor"), stores = op.take("bulk_group"),
             multicasts = op.take("multicast::cluster");
  op.choose({"1d", "2d", "3d", "4d", "5d"}), op.take("tile"), op.take("mbarrier::complete_tx::bytes"),
      op.take_ordering();
  if (!op.take("global")) return op.take_space(), op.take_space(), decode_copy_between_blocks(in);
  return [=, &in, space = op.take_space()](Warp& w, Mask lanes) {
    const Operand& global = in.operands[!stores];
    const Access access = stores ? kWrite : kRead;
    for (int i : Lanes{lanes}) {
      const SharedPlace place = shared_place(w, space, address_in(w, i, in.operands[stores]), 0, 16);
      std::vector<Piece> pieces =
          has_map ? pieces_of_box(w, i, global, place.offset, access)
                  : pieces_of_run(w, address_in(w, i, global), place.offset, w[in.reg(2)][i], access);
      if (stores) {
        for (const Piece& piece : pieces) hold(w, place_in(*w.block, piece.shared, 16), 16, kRead);
        w.stores.push_back({i, w.threads[i].store_groups + 1, std::move(pieces)});
        if (w.grid->schedule == kEarly) read_source(w, w.stores.back()), write_target(w.stores.back());
        continue;
      }
      const uint32_t barrier = barrier_beside(w, i, place, in.operands[3 - has_map]).offset;
      std::vector<Block>& blocks = w.block->cluster->blocks;
      const Mask ranks = multicasts ? w[in.reg(4 - has_map)][i] & 0xffff : 1 << place.block->rank;
      if (ranks >> blocks.size()) fault("the multicast mask %#x names a block outside the cluster", ranks);
      for (int rank : Lanes{ranks}) start_load(w, blocks[rank], pieces, barrier);
    }
    return kNext;
  };
}

inline Action decode_copy(Opcode& op, const Instruction& in) {
  if (!op.take("async") || op.take("reduce")) return {};
  return op.take("bulk") ? decode_bulk_copy(op, in) : decode_thread_copy(op, in);
}

inline Action decode_async_store(Opcode& op, const Instruction& in) {
  op.take_ordering(), op.take_space(), op.take("mbarrier::complete_tx::bytes"), op.choose({"v2", "v4"});
  return [&in, bytes = op.types.at(0).bytes()](Warp& w, Mask lanes) {
    const std::vector<int>& values = in.operands[1].registers;
    const uint8_t total = bytes * values.size();
    for (int i : Lanes{lanes}) {
      const SharedPlace to = shared_place(w, kClusterShared, address_in(w, i, in.operands[0]), total, total);
      const auto data = std::make_shared<std::vector<uint8_t>>(total);
      for (size_t n = 0; n < values.size(); ++n) memcpy(data->data() + n * bytes, &w[values[n]][i], bytes);
      start_load(w, *to.block, {{data->data(), to.offset, total, total}},
                 barrier_beside(w, i, to, in.operands[2]).offset, [data] {});
    }
    return kNext;
  };
}
