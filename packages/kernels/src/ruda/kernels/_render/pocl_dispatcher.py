"""The kernel that runs a whole list of one-item kernels in one launch on PoCL's CPU device.

It has a work-group for each core. These call the other kernels' machine code as PoCL's workers would, and spin between
one kernel and the next, where those would sleep. A core waits only for work that another has begun, and never for a
core to arrive, so the list is finished however few of the work-groups run at once.
"""

from ruda.core.dtypes import int64
from ruda.kernels._ir import Block, Function, Node, Type
from ruda.kernels._render.pocl import PoclCpuPrinter

# What a kernel may have of pointers, local arrays, its struct and its tickets.
MOST_PARAMETERS = 256
# The bytes between counters, which then share no cache line, nor a pair that is fetched together.
COUNTER_BYTES = 128

_POINTERS = [Node("parameter", Type(int64, 1, "global"), name=name) for name in ("table", "state")]
DISPATCHER = Function("dispatcher", (1, 1, 1), _POINTERS, [], [], Block(), False, False)

_SOURCE = """\
// PoCL lists the extensions that Clang may use, and `begin` adds one.
#pragma OPENCL EXTENSION __cl_clang_function_pointers : begin
#pragma OPENCL EXTENSION __cl_clang_function_pointers : enable
typedef void (*WorkGroup)(ulong *parameters, ulong *context, ulong x, ulong y, ulong z);
typedef int (*Yield)(void);
typedef int (*Sleep)(uint microseconds);
typedef int (*Clock)(int which, ulong time);

// `addresses`, `structs` and `times` are offsets in `state`. Without `times`, nothing is timed.
typedef struct { ulong steps, addresses, structs, times, yield, sleep, clock; } Arguments;
// `words` has the slot of each pointer, and then the offset of each local array.
typedef struct { ulong code, groups, grid[3], flushes, struct_bytes, pointers, locals, words[]; } Step;

#define FLUSH_DENORMALS 0x8040
#define MONOTONIC 1
// About 20 microseconds of spinning, and then a millisecond of letting other threads go first.
#define SPINS 1024
#define YIELDS 2048

__kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void ENTRY(__global const char *table, __global char *state, const Arguments arguments, __local char *local_memory,
           __global uint *tickets) {
  // `state` begins with the count of finished work-groups, and then the last step at which each group was claimed.
  __global ulong *const finished = (__global ulong *)state;
  const ulong core = get_group_id(0), times = (ulong)state + arguments.times;
  const uint mode = __builtin_ia32_stmxcsr();
  ulong parameters[MOST_PARAMETERS], pointers[MOST_PARAMETERS], context[16];
  ulong due = 0, its_struct = (ulong)state + arguments.structs;
  for (int i = 0; i < 16; i++) context[i] = i < 9;

  for (ulong number = 1; number <= arguments.steps; number++) {
    __global const Step *const step = (__global const Step *)table;
    const ulong groups = step->groups, arrays = step->pointers + step->locals;
    for (ulong i = 0; i < step->pointers; i++)
      parameters[i] = (ulong)state + arguments.addresses + 8 * step->words[i];
    parameters[step->pointers] = its_struct;
    for (ulong i = step->pointers; i <= arrays; i++) {
      pointers[i] = i < arrays ? (ulong)local_memory + step->words[i] : (ulong)tickets;
      parameters[i + 1] = (ulong)&pointers[i];
    }
    // PoCL's context begins with the number of groups, the global offset and the size of a group.
    context[0] = groups;
    for (int axis = 0; axis < 3; axis++) context[3 + axis] = step->grid[axis];
    __builtin_ia32_ldmxcsr(step->flushes ? mode | FLUSH_DENORMALS : mode);

    for (ulong looks = 0; __atomic_load_n(finished, __ATOMIC_ACQUIRE) < due; looks++) {
      if (looks < SPINS) __builtin_ia32_pause();
      else if (looks < SPINS + YIELDS) ((Yield)arguments.yield)();
      else ((Sleep)arguments.sleep)(50);
    }
    due += groups;

    for (ulong turn = 0; turn < groups; turn++) {
      const ulong group = (core + turn) % groups;
      __global ulong *const claim = (__global ulong *)(state + COUNTER_BYTES * (group + 1));
      const ulong last = __atomic_load_n(claim, __ATOMIC_RELAXED);
      if (last >= number || !__sync_bool_compare_and_swap(claim, last, number)) continue;
      if (arguments.times && number == 1 && group == 0) ((Clock)arguments.clock)(MONOTONIC, times);
      ((WorkGroup)step->code)(parameters, context, group, 0, 0);
      if (__sync_add_and_fetch(finished, 1) == due) {
        if (arguments.times) ((Clock)arguments.clock)(MONOTONIC, times + 16 * number);
        break;
      }
    }
    table += sizeof(Step) + 8 * arrays;
    its_struct += step->struct_bytes;
  }
  __builtin_ia32_ldmxcsr(mode);
}
"""


class DispatcherPrinter(PoclCpuPrinter):
    """Prints `DISPATCHER`, which takes all `local_bytes` of a core's local memory for the kernels that it calls."""

    def __init__(self, local_bytes: int, declares: bool) -> None:
        super().__init__(DISPATCHER, builtin_bytes=16, avx512=False, declares=declares)
        self._local_bytes = local_bytes

    def render(self) -> str:
        self._builtin("size_t", "get_group_id", ["uint"], "const")
        macros = {"ENTRY": self.entry, "MOST_PARAMETERS": MOST_PARAMETERS, "COUNTER_BYTES": COUNTER_BYTES}
        defined = "".join(f"#define {name} {value}\n" for name, value in macros.items())
        return f"{''.join(self._prototypes) * self._declares}{defined}{_SOURCE}"

    def local_arguments(self) -> list[int]:
        return [self._local_bytes]
