// Finds an instruction's twin, and has those of the few that are neither copies nor matrix operations.
#include "instructions.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <unordered_map>

namespace sim {

bool Name::has(const char *part) const { return std::find(begin(), end(), part) != end(); }

namespace {

uint32_t narrowed(uint32_t bits, bool is_brain) {
  float single;
  memcpy(&single, &bits, 4);
  if (is_brain) return single != single ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const _Float16 half = single;
  uint16_t result;
  memcpy(&result, &half, 2);
  return result;
}

Twin warp_twin(const Name &name) {
  if (name[0] == "shfl" && name.has("idx"))
    return [](Operands o) { o.at(0) = gather(&o.at(1), 4)[o.at(2) % kWarp].words[0]; };
  if ((name[0] == "vote" && name.has("ballot")) || (name[0] == "match" && name.has("any")))
    return [is_vote = name[0] == "vote"](Operands o) {
      const Offer *all = gather(&o.at(1), 4);
      uint32_t found = 0;
      for (unsigned lane = 0; lane < kWarp; lane++)
        found |= uint32_t(is_vote ? all[lane].words[0] != 0 : all[lane].words[0] == o.at(1)) << lane;
      o.at(0) = found;
    };
  if (name[0] == "popc") return [](Operands o) { o.at(0) = __builtin_popcount(o.at(1)); };
  if (name[0] == "cvt" && name.has("rna") && name.has("tf32"))
    return [](Operands o) { o.at(0) = (o.at(1) >> 23 & 0xff) == 0xff ? o.at(1) : (o.at(1) + 0x1000) & ~0x1fffu; };
  if (name[0] == "cvt" && name.has("rn") && name.has("tf32"))
    return [](Operands o) {
      const uint32_t bits = o.at(1);
      o.at(0) = (bits >> 23 & 0xff) == 0xff ? bits : (bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu;
    };
  if (name[0] == "ex2") return [](Operands o) { o.at<float>(0) = o.at<float>(1) < -126 ? 0 : exp2f(o.at<float>(1)); };
  if (name[0] == "cvt" && (name.has("f16x2") || name.has("bf16x2")))
    return [is_brain = name.has("bf16x2")](Operands o) { o.at(0) = narrowed(o.at(1), is_brain) << 16 | narrowed(o.at(2), is_brain); };
  return nullptr;
}

Twin find_twin(const char *text) {
  Name name;
  std::istringstream parts(text);
  for (std::string part; std::getline(parts, part, '.');) name.push_back(part);
  for (auto find : {warp_twin, matrix_twin, copy_twin})
    if (Twin twin = find(name)) return twin;
  return [](Operands) { fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "an instruction that has no twin"); };
}

}  // namespace

bool abandon_async_work() { return abandon_products() | abandon_copies(); }

}  // namespace sim

// Kernels are never unloaded, so the address of a name stands for it.
extern "C" void sim_instruction(const char *name, void *const *operands, size_t count) {
  static auto &twins = *new std::unordered_map<const char *, sim::Twin>;
  sim::Twin &twin = twins[name];
  if (!twin) twin = sim::find_twin(name);
  twin({operands, count});
}
