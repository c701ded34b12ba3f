// The warpgroup's asynchronous product.
//
// It is computed when it starts, and holds its registers and shared memory until a wait shows its end. So
// whatever would make its result depend on timing is a fault, under every schedule.
#pragma once

#include "fragments.h"
#include "tensor_map.h"

// The canonical layouts, in pieces of 16 bytes.
struct Descriptor {
  uint32_t start, leading, stride, span;

  explicit Descriptor(uint64_t bits)
      : start((bits & 0x3fff) << 4),
        leading((bits >> 16 & 0x3fff) << 4),
        stride((bits >> 32 & 0x3fff) << 4),
        span(bits >> 62 ? 256 >> (bits >> 62) : 16) {
    if (bits >> 49 & 7) fault("the emulator knows only descriptors whose base offset is 0");
  }

  // A piece runs along K.
  uint32_t k_major(int row, int piece) const {
    return swizzled(start + row / 8 * stride + row % 8 * span + piece * (span == 16 ? leading : 16), span);
  }

  // A piece runs along M or N.
  uint32_t mn_major(int piece, int k) const {
    if (span == 16) return start + piece * stride + k / 8 * leading + k % 8 * 16;
    const int across = span / 16;
    return swizzled(start + piece / across * leading + piece % across * 16 + k / 8 * stride + k % 8 * span,
                    span);
  }
};

template <int kPitch>
void read_shared_operand(Warp& w, int reg, Type type, bool is_mn_major, int first, int rows,
                         float (*out)[kPitch]) {
  const Descriptor descriptor(uniform(w, kAllLanes, reg, ~0ull));
  const int packed = 128 / type.bits;
  for (int i = 0; i < 2 * rows; ++i) {
    const int row = is_mn_major ? i / 16 * 8 : i / 2, k = is_mn_major ? i % 16 : i % 2 * packed;
    const uint32_t offset =
        is_mn_major ? descriptor.mn_major((first + row) / 8, k) : descriptor.k_major(first + row, i % 2);
    const SharedPlace place = place_in(*w.block, offset, 16);
    hold(w, place, 16, kRead);
    w.products.back().pieces.push_back(offset);
    const uint8_t* data = place.data();
    for (int n = 0; n < packed; ++n, data += type.bits / 8) {
      uint32_t bits = 0;
      type.bits == 16  ? memcpy(&bits, data, 2)
      : type.bits == 8 ? memcpy(&bits, data, 1)
                       : memcpy(&bits, data, 4);
      (is_mn_major ? out[k][row + n] : out[k + n][row]) = to_float(type.kind, bits);
    }
  }
}

inline Action decode_product(Opcode& op, Instruction& in) {
  int m, columns, depth;
  if (!op.take_shape(m, columns, depth) || op.types.at(0).kind != kF32) return {};
  in.role = Instruction::kProduct;
  const Type a = op.types.at(1), b = op.types.at(2);
  const bool is_a_shared = !in.operands.at(1).is_vector;
  return [=, &in](Warp& w, Mask lanes) {
    check_whole_warp(lanes);
    const auto flag = [&](size_t operand) {
      return operand < in.operands.size() && uniform(w, lanes, in.reg(operand), 1);
    };
    w.claims.resize(w.grid->kernel->registers);
    w.latest_group = w.committed_groups + 1;
    w.products.push_back({w.latest_group});
    Matrices matrices;
    if (is_a_shared) {
      read_shared_operand(w, in.reg(1), a, flag(6), w.index % 4 * 16, 16, matrices.a);
    } else {
      matrices.read_operand(w, in.operands[1], a, 2, matrices.a);
      for (int reg : in.operands[1].registers) {
        if (w.claims[reg].as_sum > w.ended_groups)
          fault("an operand is the sum of a wgmma that is still in flight");
        w.claims[reg].as_operand = w.latest_group;
      }
    }
    read_shared_operand(w, in.reg(2), b, flag(6 + is_a_shared), 0, columns, matrices.b);
    matrices.read_sums(w, in.operands[0], flag(3));
    matrices.multiply(columns, depth, int(w[in.reg(4)][0]) * int(w[in.reg(5)][0]));
    matrices.write_sums(w, in.operands[0]);
    for (int reg : in.operands[0].registers) w.claims[reg].as_sum = w.latest_group;
    return kNext;
  };
}

// The four warps make one product, so when it has ended for one, it no longer reads shared memory for any.
inline Outcome wait_for_products(Warp& w, uint32_t left) {
  if (w.committed_groups <= w.ended_groups + left) return kNext;
  const uint32_t last = w.committed_groups - left;
  if (w.index / 4 * 4 + 4u > w.block->warps.size()) fault("this warp is in no whole warpgroup");
  Warp* const group = &w.block->warps[w.index / 4 * 4];
  for (int i = 0; i < 4; ++i)
    if (group[i].committed_groups < last) return kBlocked;
  if (!w.products.empty() && w.products[0].group <= last && is_delayed(w)) return kBlocked;
  w.delay = Warp::kRunning;
  for (int i = 0; i < 4; ++i) {
    std::vector<Product>& products = group[i].products;
    auto product = products.begin();
    for (; product != products.end() && product->group <= last; ++product)
      for (uint32_t offset : product->pieces) release({w.block, offset}, 16, kRead);
    products.erase(products.begin(), product);
  }
  w.ended_groups = last;
  ++w.grid->changes;
  return kNext;
}

inline Action decode_wgmma(Opcode& op, Instruction& in) {
  in.needs_whole_warp = op.take("sync") && op.take("aligned");
  if (op.take("fence")) return do_nothing;
  if (op.take("commit_group"))
    return [](Warp& w, Mask) { return ++w.committed_groups, ++w.grid->changes, kNext; };
  if (op.take("wait_group"))
    return [left = in.reg(0)](Warp& w, Mask) { return wait_for_products(w, w[left][0]); };
  return op.take("mma_async") ? decode_product(op, in) : Action();
}

// Comes before any other instruction while products are in flight. A move of a sum is only a new name for
// it, which the assembler removes, so the claim moves along.
inline void check_claims(Warp& w, const Instruction& in, Mask lanes) {
  const auto is_sum = [&](int reg) { return w.claims[reg].as_sum > w.ended_groups; };
  const auto is_operand = [&](int reg) { return w.claims[reg].as_operand > w.ended_groups; };
  const char* const overwritten = "a register is overwritten while a wgmma that uses it is in flight";
  if (in.role == Instruction::kMove) {
    const int to = in.reg(0), from = in.reg(1);
    for (int i : Lanes{(is_sum(to) && !is_sum(from)) || (is_operand(to) && !is_operand(from)) ? lanes : 0})
      if (uint32_t(w[to][i] ^ w[from][i])) fault("%s", overwritten);
    if (is_sum(from) || !is_sum(to)) w.claims[to].as_sum = w.claims[from].as_sum;
    return;
  }
  for (const Operand& operand : in.operands) {
    for (int reg : operand.registers) {
      if (is_sum(reg)) fault("a sum is touched while its wgmma is in flight");
      if (is_operand(reg) && &operand == &in.operands[0] && !operand.is_address) fault("%s", overwritten);
    }
  }
}
