// The parts of an opcode. A decoder takes those that it understands, and any that is left over makes the
// instruction unknown, so that no modifier is ever ignored by accident.
#pragma once

#include "memory.h"
#include "numbers.h"

struct Opcode {
  std::string name;
  std::vector<std::string> modifiers;
  std::vector<Type> types;

  explicit Opcode(const std::string& opcode) {
    for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
      end = opcode.find('.', start);
      const std::string part = opcode.substr(start, end - start);
      const Type type = type_named(part);
      start == 0 ? void(name = part) : type.bits ? types.push_back(type) : modifiers.push_back(part);
    }
  }

  bool take(const char* modifier) {
    for (auto each = modifiers.begin(); each != modifiers.end(); ++each)
      if (*each == modifier) return modifiers.erase(each), true;
    return false;
  }

  // The position of the first of these that it has, or -1.
  int choose(std::initializer_list<const char*> choices) {
    for (const auto& choice : choices)
      if (take(choice)) return &choice - choices.begin();
    return -1;
  }

  Space take_space(Space otherwise = kGeneric) {
    const Space spaces[] = {otherwise,      kGlobal, kGlobal, kShared, kShared,
                            kClusterShared, kLocal,  kParam,  kParam};
    return spaces[1 + choose({"global", "const", "shared", "shared::cta", "shared::cluster", "local", "param",
                              "param::entry"})];
  }

  // Memory is sequentially consistent here, and has no caches. Returns whether any ordering was asked for.
  bool take_ordering() {
    choose({"weak"}), choose({"cta", "cluster", "gpu", "sys"}), choose({"ca", "cg", "cs", "lu", "wb", "wt"});
    take("nc");
    for (size_t i = modifiers.size(); i-- > 0;)
      if (modifiers[i].rfind("L1::", 0) == 0 || modifiers[i].rfind("L2::", 0) == 0)
        modifiers.erase(modifiers.begin() + i);
    return choose({"cv", "relaxed", "acquire", "release", "acq_rel"}) >= 0;
  }

  // Reads a modifier such as m16n8k16.
  bool take_shape(int& m, int& n, int& k) {
    for (const std::string& each : modifiers)
      if (sscanf(each.c_str(), "m%dn%dk%d", &m, &n, &k) == 3) return take(std::string(each).c_str());
    return false;
  }
};

inline Outcome do_nothing(Warp&, Mask) { return kNext; }
