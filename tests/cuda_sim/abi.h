// What the simulated driver and the kernels built for it know about each other.
#pragma once
#include <cstddef>
#include <cstdint>

namespace sim {

constexpr unsigned kFirstSharedAddress = 1024;

struct Dim3 { unsigned x, y, z; };

// The thread that is running. There is only one at a time.
struct Place { Dim3 thread, block, block_dim, grid_dim; };

struct Kernel {
  const char *name;
  size_t parameter_bytes, last_parameter;
  unsigned most_threads;
  void (*run)(const char *parameters);
  char *shared_begin, *shared_end;
};

}  // namespace sim

extern "C" {
extern sim::Place sim_place;
extern unsigned char sim_dynamic_shared[];
void sim_barrier();
uint64_t sim_shuffle_xor(unsigned members, uint64_t value, int mask);
void sim_instruction(const char *name, void *const *operands, size_t count);
}
