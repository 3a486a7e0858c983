// Runs each block of a grid with a fiber for each thread, and checks every access that the kernel makes.
//
// Kernels are built with the compiler's sanitizers in their call-out form. The functions that those call
// are defined here, in place of the sanitizers' own libraries.
#include "machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

sim::Place sim_place;
alignas(1024) unsigned char sim_dynamic_shared[sim::kSharedBytes];

namespace sim {
namespace {

constexpr size_t kStackBytes = 256 << 10, kGap = 4096;

char *reserve(size_t bytes) {
  return (char *)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// These outlive static destruction, since PyCUDA frees memory as the interpreter exits.
auto &allocations = *new std::map<uintptr_t, Allocation>;
size_t allocated = 0;
char *const stacks = reserve(kStackBytes * kMostThreads);

#if defined(__x86_64__)
// swapcontext makes a system call for the signal mask, which would be most of the time.
struct Registers { void *stack; };
extern "C" void sim_switch(Registers *from, Registers *to);
asm(R"(.text
  .type sim_switch, @function
sim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

void prepare(Registers &registers, char *stack, void (*entry)()) {
  void **top = (void **)(stack + kStackBytes);
  top[-2] = (void *)entry;
  registers.stack = top - 8;
}
#else
using Registers = ucontext_t;
void sim_switch(Registers *from, Registers *to) { swapcontext(from, to); }

void prepare(Registers &registers, char *stack, void (*entry)()) {
  getcontext(&registers);
  registers.uc_stack = {stack, 0, kStackBytes};
  makecontext(&registers, entry, 0);
}
#endif

enum class State { ready, at_barrier, at_meeting, polling, done };

struct Thread {
  Registers registers;
  State state;
  Offer offered;
};
struct Warp { Offer offers[kWarp]; uint64_t meeting; };

// Who last touched a byte of shared memory. An epoch is the time between two barriers of a block.
struct Touch { uint32_t written, read; uint16_t writer, reader; };
constexpr uint16_t kMany = 0xffff;

Thread threads[kMostThreads];
Warp warps[kMostThreads / kWarp];
uint64_t all_meetings = 0;
bool has_progressed;
Touch touches[kStaticSharedBytes + kSharedBytes];
Registers scheduler;
const Grid *grid;
unsigned running;
uint32_t epoch = 0;
Fault &fault = *new Fault;
Allocation recent[4];

void yield(State state) {
  threads[running].state = state;
  sim_switch(&threads[running].registers, &scheduler);
}

void entry() {
  grid->kernel->run(grid->parameters.data());
  yield(State::done);
}

void touch_shared(size_t offset, size_t bytes, bool write) {
  for (size_t at = offset; at < offset + bytes; at += std::min<size_t>(bytes, 2)) {
    Touch &last = touches[at];
    if ((last.written == epoch && last.writer != running) || (write && last.read == epoch && last.reader != running))
      fail(CUDA_ERROR_LAUNCH_FAILED, "missing barrier: a race on shared memory");
    if (write) {
      last.written = epoch, last.writer = running;
    } else {
      last.reader = last.read == epoch && last.reader != running ? kMany : running;
      last.read = epoch;
    }
  }
}

inline bool within(uintptr_t at, size_t bytes, const void *begin, size_t length) {
  return at - (uintptr_t)begin < length && at + bytes - (uintptr_t)begin <= length;
}

inline void check(uintptr_t at, size_t bytes, bool write) {
  if (within(at, bytes, stacks + running * kStackBytes, kStackBytes)) return;
  const Kernel &kernel = *grid->kernel;
  if (within(at, bytes, kernel.shared_begin, kernel.shared_end - kernel.shared_begin))
    return touch_shared(at - (uintptr_t)kernel.shared_begin, bytes, write);
  for (const Allocation &known : recent)
    if (at >= known.begin && at + bytes <= known.end) return;
  if (within(at, bytes, sim_dynamic_shared, grid->dynamic_shared))
    return touch_shared(kStaticSharedBytes + at - (uintptr_t)sim_dynamic_shared, bytes, write);
  const Allocation *found = find(at, bytes);
  if (!found) fail(CUDA_ERROR_ILLEGAL_ADDRESS, write ? "out-of-bounds write" : "out-of-bounds read");
  if (found->context != grid->context) fail(CUDA_ERROR_ILLEGAL_ADDRESS, "access to another context's memory");
  std::copy_backward(recent, std::end(recent) - 1, std::end(recent));
  recent[0] = *found;
}

// Completes the meeting of each warp whose threads have all arrived.
bool exchange(unsigned count) {
  bool any = false;
  for (Thread *warp = threads; warp + kWarp <= threads + count; warp += kWarp) {
    if (!std::all_of(warp, warp + kWarp, [](Thread &t) { return t.state == State::at_meeting; })) continue;
    Warp &met = warps[(warp - threads) / kWarp];
    met.meeting = ++all_meetings;
    for (unsigned lane = 0; lane < kWarp; lane++) {
      met.offers[lane] = warp[lane].offered;
      warp[lane].state = State::ready;
    }
    any = true;
  }
  return any;
}

void run_block(bool rising) {
  const Dim3 size = grid->threads;
  const unsigned count = size.x * size.y * size.z;
  if (grid->kernel->shared_begin)
    memset(grid->kernel->shared_begin, 0xff, grid->kernel->shared_end - grid->kernel->shared_begin);
  memset(sim_dynamic_shared, 0xff, grid->dynamic_shared);
  for (unsigned i = 0; i < count; i++) {
    prepare(threads[i].registers, stacks + i * kStackBytes, entry);
    threads[i].state = State::ready;
  }
  auto all = [&](State s) { return std::all_of(threads, threads + count, [&](Thread &t) { return t.state == s; }); };
  abandon_async_work();
  for (epoch++;;) {
    bool any_polls = has_progressed = false;
    for (unsigned turn = 0; turn < count; turn++) {
      running = rising ? turn : count - 1 - turn;
      if (threads[running].state != State::ready && threads[running].state != State::polling) continue;
      sim_place.thread = {running % size.x, running / size.x % size.y, running / size.x / size.y};
      sim_switch(&scheduler, &threads[running].registers);
      if (fault.code) return;
      any_polls |= threads[running].state == State::polling;
    }
    if (exchange(count) || (any_polls && has_progressed)) continue;
    if (any_polls) {
      fault = {CUDA_ERROR_LAUNCH_TIMEOUT, "the block hangs at an mbarrier"};
      return;
    }
    if (all(State::done)) {
      if (abandon_async_work()) fault = {CUDA_ERROR_LAUNCH_FAILED, "missing wait: a block ended with work under way"};
      return;
    }
    if (!all(State::at_barrier)) {
      fault = {CUDA_ERROR_LAUNCH_FAILED, "only some threads reached a barrier or a shuffle"};
      return;
    }
    epoch++;
    for (unsigned i = 0; i < count; i++) threads[i].state = State::ready;
  }
}

}  // namespace

unsigned running_thread() { return running; }

void fail(CUresult code, const char *what) {
  fault = {code, what};
  fault.message += " by thread " + std::to_string(running) + " of block " + std::to_string(sim_place.block.x);
  yield(State::done);
}

void access(const void *address, size_t bytes, bool write) { check(uintptr_t(address), bytes, write); }

void publish(const void *address, size_t bytes) {
  std::fill_n(touches + kStaticSharedBytes + ((const unsigned char *)address - sim_dynamic_shared), bytes, Touch{});
}

const Offer *gather(const void *offered, size_t bytes) {
  memcpy(&threads[running].offered, offered, bytes);
  yield(State::at_meeting);
  return warps[running / kWarp].offers;
}

uint64_t meetings() { return warps[running / kWarp].meeting; }
void poll() { yield(State::polling); }
void progress() { has_progressed = true; }

uintptr_t allocate(size_t bytes, CUcontext context) {
  if (bytes > kMemoryBytes - allocated) return 0;
  // The gaps keep an overrun from landing in a neighbour.
  uintptr_t begin = (uintptr_t)reserve(bytes + 2 * kGap) + kGap;
  allocations[begin] = {begin, begin + bytes, context};
  allocated += bytes;
  return begin;
}

bool release(uintptr_t address) {
  auto found = allocations.find(address);
  if (found == allocations.end()) return false;
  allocated -= found->second.end - address;
  munmap((char *)address - kGap, found->second.end - address + 2 * kGap);
  allocations.erase(found);
  return true;
}

const Allocation *find(uintptr_t address, size_t bytes) {
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return nullptr;
  const Allocation &before = std::prev(next)->second;
  return address + bytes <= before.end ? &before : nullptr;
}

Fault run(const Grid &launched, Order order) {
  static unsigned blocks_run = 0;
  grid = &launched;
  fault = {};
  std::fill(recent, std::end(recent), Allocation{});
  sim_place.block_dim = grid->threads, sim_place.grid_dim = grid->blocks;
  for (unsigned z = 0; z < grid->blocks.z; z++)
    for (unsigned y = 0; y < grid->blocks.y; y++)
      for (unsigned x = 0; x < grid->blocks.x && !fault.code; x++) {
        sim_place.block = {x, y, z};
        run_block(order == Order::alternating ? blocks_run++ % 2 : order == Order::rising);
      }
  if (fault.code) fault.message = grid->kernel->name + (": " + fault.message);
  return fault;
}

}  // namespace sim

using namespace sim;

extern "C" {

void sim_barrier() { yield(State::at_barrier); }

uint64_t sim_shuffle_xor(unsigned members, uint64_t value, int mask) {
  if (members != 0xffffffff) fail(CUDA_ERROR_NOT_SUPPORTED, "a shuffle among part of a warp is not simulated");
  memcpy(&value, gather(&value, sizeof value) + (running ^ mask) % kWarp, sizeof value);
  return value;
}

#define CHECKS(bytes)                                                        \
  void __asan_load##bytes##_noabort(uintptr_t at) { check(at, bytes, false); } \
  void __asan_store##bytes##_noabort(uintptr_t at) { check(at, bytes, true); }
CHECKS(1) CHECKS(2) CHECKS(4) CHECKS(8) CHECKS(16)
void __asan_loadN_noabort(uintptr_t at, size_t bytes) { check(at, bytes, false); }
void __asan_storeN_noabort(uintptr_t at, size_t bytes) { check(at, bytes, true); }
void __asan_handle_no_return() {}
void __ubsan_handle_type_mismatch_v1_abort(void *, void *) { fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned access"); }

}
