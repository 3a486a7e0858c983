// Twins of the instructions that kernels name in inline PTX, written from NVIDIA's PTX manual.
#pragma once
#include <cstring>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "machine.h"

namespace sim {

// The addresses of an instruction's operands: those that it writes, then the rest. One named twice is listed once.
struct Operands {
  void *const *list;
  size_t count;
  template <typename T = uint32_t> T &at(size_t place) const { return *(T *)list[place]; }
};
using Twin = std::function<void(Operands)>;

// An instruction's name, cut at its dots.
struct Name : std::vector<std::string> {
  bool has(const char *part) const;
};

// Each gives nothing for a name that is not one of its own.
Twin matrix_twin(const Name &name);
Twin copy_twin(const Name &name);

// Whether a block has left work of that kind unfinished. They also forget it.
bool abandon_products();
bool abandon_copies();

// Shared addresses start where they do on a device, after a kilobyte that the driver keeps.
inline unsigned char *shared(uint32_t address) { return sim_dynamic_shared + address - kFirstSharedAddress; }

// The swizzle of 128 bytes: bits 7 to 9 of an address flip bits 4 to 6.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

template <typename T> T read_shared(uint32_t address) {
  access(shared(address), sizeof(T), false);
  return *(T *)shared(address);
}

}  // namespace sim
