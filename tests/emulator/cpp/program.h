// A kernel as the parser leaves it. Every operand is a register: constants, special registers and the
// addresses of variables get registers of their own, which are filled in when a warp starts.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "fault.h"

using Mask = uint32_t;  // a bit for each lane
struct Warp;

enum Outcome {
  kNext,
  kYield,    // done, and other warps get to act on it first
  kPolled,   // done, but it found that what it looks for has not happened yet
  kBlocked,  // not done: it is tried again later
};
using Action = std::function<Outcome(Warp&, Mask)>;

// One register, or several for {a, b}, a|p and [a, {x, y}].
struct Operand {
  std::vector<int> registers;
  int64_t offset = 0;  // as in [a + 16]
  bool is_address = false, is_vector = false, is_negated = false, is_predicate = false;
  std::string label;
};

struct Instruction {
  std::string opcode;
  std::vector<Operand> operands;
  int guard = -1;
  bool is_guard_negated = false;
  int line = 0, source = -1;
  std::vector<int> targets;  // of a branch

  // The decoder fills in the rest.
  enum Role { kPlain, kMove, kProduct, kBranch, kExit, kWarpSync } role = kPlain;
  Action action;
  bool needs_whole_warp = false, is_racing = false;
  int members = -1;  // or else the register that names the lanes which must arrive together

  int reg(int operand, int element = 0) const { return operands.at(operand).registers.at(element); }
};

struct SourceLine {
  int file, line, inlined_at;
};

struct Preset {
  enum What { kConstant, kSpecial, kSharedAddress, kDynamicSharedAddress } what;
  int reg;
  uint64_t value;
  std::string name;
};

struct Parameter {
  int offset, bytes;
};

struct Range {
  uint64_t start, bytes;
};

struct Module;

struct Kernel {
  const Module* module;
  std::string name;
  std::vector<Instruction> code;
  std::vector<Preset> presets;
  std::vector<Parameter> parameters;
  int registers = 1;  // the first takes the results that are thrown away
  int parameter_bytes = 0, local_bytes = 0, static_shared_bytes = 0, dynamic_alignment = 16;
  int most_threads = 1024, least_blocks = 0, cluster[3] = {};
  int allowed_shared_bytes = -1;
  bool allows_large_clusters = false, is_decoded = false;
};

struct Module {
  std::string path;
  std::map<std::string, Kernel> kernels;
  std::map<int, std::string> files;
  std::vector<SourceLine> sources;
  std::vector<Range> variables;

  // The PTX line, and then the source lines from the innermost call outwards.
  std::string place_of(const Instruction& in) const {
    std::string place = text("%s at PTX line %d", in.opcode.c_str(), in.line);
    const char* separator = ", from ";
    for (int i = in.source; i >= 0; i = sources[i].inlined_at, separator = " < ") {
      const auto file = files.find(sources[i].file);
      const std::string path = file == files.end() ? "?" : file->second;
      place += text("%s%s:%d", separator, path.substr(path.rfind('/') + 1).c_str(), sources[i].line);
    }
    return place;
  }
};
