// A warp's matrices in registers: ldmatrix, stmatrix, movmatrix and mma.sync.
//
// Four lanes share a row. Lane t of them holds the t-th four bytes of every 16 in an operand's row, and the
// t-th two of every eight sums.
#pragma once

#include "opcode.h"

constexpr int kMostDepth = 32, kMostColumns = 256;

// A warp's 16 rows of a product.
struct Matrices {
  float a[kMostDepth][16], b[kMostDepth][kMostColumns], sums[16][kMostColumns];

  // Calls visit(row, column, the register's bits in that lane).
  template <class Visit>
  static void for_sums(Warp& w, const Operand& sums, Visit visit) {
    for (size_t n = 0; n < sums.registers.size(); ++n)
      for (int i = 0; i < 32; ++i)
        visit(i / 4 + n % 4 / 2 * 8, n / 4 * 8 + i % 4 * 2 + n % 2, w[sums.registers[n]][i]);
  }

  void read_sums(Warp& w, const Operand& from, bool keeps) {
    for_sums(w, from, [&](int row, int column, uint64_t bits) {
      sums[row][column] = keeps ? to_float(kF32, bits) : 0;
    });
  }

  void write_sums(Warp& w, const Operand& to) {
    for_sums(w, to,
             [&](int row, int column, uint64_t& bits) { bits = bits_as<uint32_t>(sums[row][column]); });
  }

  // Successive registers go down the `blocks` blocks of 8 rows first, and then along the depth.
  template <int kPitch>
  static void read_operand(Warp& w, const Operand& from, Type type, int blocks, float (*out)[kPitch]) {
    const int packed = 32 / type.bits;
    for (size_t n = 0; n < from.registers.size(); ++n)
      for (int i = 0; i < 32; ++i)
        for (int part = 0; part < packed; ++part)
          out[(n / blocks * 4 + i % 4) * packed + part][n % blocks * 8 + i / 4] =
              to_float(type.kind, w[from.registers[n]][i] >> part * type.bits);
  }

  void multiply(int columns, int depth, float sign = 1) {
    using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < columns; column += 8) {
        Four left = {}, right = {};
        for (int k = 0; k < depth; ++k) {
          left += a[k][row] * *reinterpret_cast<Four*>(&b[k][column]);
          right += a[k][row] * *reinterpret_cast<Four*>(&b[k][column + 4]);
        }
        *reinterpret_cast<Four*>(&sums[row][column]) += sign * left;
        *reinterpret_cast<Four*>(&sums[row][column + 4]) += sign * right;
      }
    }
  }
};

inline void check_whole_warp(Mask lanes) {
  if (lanes != kAllLanes) fault("all 32 lanes must take part, but only %#x do", lanes);
}

inline Action decode_warp_product(Opcode& op, Instruction& in) {
  int m, n, depth;
  in.needs_whole_warp = op.take("sync") && op.take("aligned");
  if (!op.take_shape(m, n, depth) || m != 16 || !op.take("row") || !op.take("col")) return {};
  const Type a = op.types.at(1), b = op.types.at(2);
  if (op.types[0].kind != kF32 || op.types.at(3).kind != kF32) return {};
  return [=, &in](Warp& w, Mask lanes) {
    check_whole_warp(lanes);
    Matrices matrices;
    matrices.read_operand(w, in.operands[1], a, 2, matrices.a);
    matrices.read_operand(w, in.operands[2], b, 1, matrices.b);
    matrices.read_sums(w, in.operands[3], true);
    matrices.multiply(8, depth);
    matrices.write_sums(w, in.operands[0]);
    return kNext;
  };
}

// ldmatrix, stmatrix and movmatrix.
inline Action decode_matrix_move(Opcode& op, Instruction& in) {
  in.needs_whole_warp = op.take("sync") && op.take("aligned");
  if (!op.take("m8n8")) return {};
  op.choose({"x1", "x2", "x4"});
  const bool transposes = op.take("trans"), stores = op.name == "stmatrix", stays = op.name == "movmatrix";
  const Space space = op.take_space();
  return [=, &in](Warp& w, Mask lanes) {
    check_whole_warp(lanes);
    const std::vector<int>& values = in.operands[stores].registers;
    uint16_t *rows[32], copy[8][8];
    for (int i = 0; i < 8 * int(values.size()); ++i) {
      rows[i] = stays
                    ? copy[i]
                    : reinterpret_cast<uint16_t*>(memory_at(
                          w, i, space, address_in(w, i, in.operands[!stores]), 16, stores ? kWrite : kRead));
    }
    for (int i = 0; stays && i < 32; ++i) memcpy(&copy[i / 4][i % 4 * 2], &w[in.reg(1)][i], 4);
    for (size_t n = 0; n < values.size(); ++n) {
      for (int i = 0; i < 32; ++i) {
        const int row = i / 4, column = i % 4 * 2;
        uint16_t& low = transposes ? rows[8 * n + column][row] : rows[8 * n + row][column];
        uint16_t& high = transposes ? rows[8 * n + column + 1][row] : rows[8 * n + row][column + 1];
        uint64_t& bits = w[values[n]][i];
        stores ? void((low = bits, high = bits >> 16)) : void(bits = low | uint32_t(high) << 16);
      }
    }
    w.grid->changes += stores;
    return kNext;
  };
}
