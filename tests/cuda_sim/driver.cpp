// The entry points of libcuda that PyCUDA and ruda use, over two simulated devices.
//
// Queued work runs only when something waits for it, and then only the work that the wait depends on. So
// a missing dependency between streams gives a wrong result every time, not once in a while.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "machine.h"

using Clock = std::chrono::steady_clock;

// The point in a stream after its first `count` tasks.
struct Mark { CUstream stream; size_t count; };
struct Task { std::vector<Mark> after; std::function<void()> work; };

struct CUstream_st {
  CUcontext context;
  bool blocking;
  std::deque<Task> pending = {};
  size_t done = 0;
  bool is_destroyed = false;
  Mark end() { return {this, done + pending.size()}; }
};
struct CUctx_st {
  int device;
  CUstream_st legacy = {this, true};
  std::vector<CUstream> streams = {};
};
struct CUevent_st { Mark mark; std::shared_ptr<Clock::time_point> time; };
struct CUfunc_st { const sim::Kernel *kernel; CUcontext context; unsigned dynamic_shared; };
struct CUmod_st { CUfunc_st function; };
// A node waits for those at the positions `after`. An executable has copies of the nodes as they were.
struct CUgraphNode_st { CUgraph graph; size_t position; std::vector<size_t> after; sim::Grid grid; };
struct CUgraph_st { std::deque<CUgraphNode_st> nodes; bool is_destroyed; };
struct CUgraphExec_st { CUgraph source; CUcontext context; std::deque<CUgraphNode_st> nodes; Mark last_launch; };

namespace {

constexpr int kDevices = 2;
constexpr char kImageTag[] = "simulated cubin:";

std::mutex &lock = *new std::mutex;
CUcontext primaries[kDevices] = {new CUctx_st{0}, new CUctx_st{1}};
thread_local struct { CUcontext entries[64]; int depth; } stack;
sim::Fault &fault = *new sim::Fault;
sim::Order order = sim::Order::alternating;
int live_allocations = 0;
struct Counts { int kernel_launches, graph_launches, node_updates, live_graphs, context_waits; } counts;

CUcontext current() { return stack.depth ? stack.entries[stack.depth - 1] : nullptr; }

CUstream resolve(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY ? &current()->legacy : stream; }

void drain(Mark mark) {
  while (mark.stream && mark.stream->done < mark.count) {
    Task task = std::move(mark.stream->pending.front());
    for (Mark earlier : task.after) drain(earlier);
    if (task.work && !fault.code) task.work();
    mark.stream->pending.pop_front();
    mark.stream->done++;
  }
}

CUresult finish(Mark mark) {
  drain(mark);
  return fault.code;
}

CUresult finish_context() {
  for (CUstream stream : current()->streams) drain(stream->end());
  return finish(current()->legacy.end());
}

CUresult enqueue(CUstream handle, std::function<void()> work, std::vector<Mark> after = {}) {
  CUstream stream = resolve(handle);
  CUcontext context = stream->context;
  if (stream->is_destroyed) return CUDA_ERROR_CONTEXT_IS_DESTROYED;
  if (context != current()) return CUDA_ERROR_INVALID_HANDLE;
  // The default stream and the blocking streams wait for each other.
  if (stream == &context->legacy) {
    for (CUstream other : context->streams)
      if (other->blocking && !other->pending.empty()) after.push_back(other->end());
  } else if (stream->blocking) {
    after.push_back(context->legacy.end());
  }
  stream->pending.push_back({std::move(after), std::move(work)});
  return fault.code;
}

CUresult refuse(CUresult code, const char *why) {
  fprintf(stderr, "simulated driver: %s\n", why);
  return code;
}

CUresult copy_in(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  if (!sim::find(to, bytes)) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [=, data = std::string((const char *)from, bytes)] { memcpy((void *)to, data.data(), bytes); });
}

// A copy to pageable memory has finished when it returns, even if it is called asynchronous.
CUresult copy_out(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  if (!sim::find(from, bytes)) return CUDA_ERROR_INVALID_VALUE;
  CUresult result = enqueue(stream, [=] { memcpy(to, (void *)from, bytes); });
  CUresult waited = finish(resolve(stream)->end());
  return result ? result : waited;
}

// Checks a launch, whose parameters must come as one buffer in `extra`, and copies those.
CUresult describe(sim::Grid *grid, CUfunction function, sim::Dim3 blocks, sim::Dim3 threads, unsigned shared,
                  void **parameters, void **extra) {
  if (!function || parameters || !extra || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER ||
      extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != CU_LAUNCH_PARAM_END)
    return refuse(CUDA_ERROR_INVALID_VALUE, "no kernel, or no buffer of arguments");
  const sim::Kernel &kernel = *function->kernel;
  const size_t declared = kernel.shared_end - kernel.shared_begin, bytes = *(size_t *)extra[3];
  if (function->context != current()) return refuse(CUDA_ERROR_INVALID_HANDLE, "the kernel is in another context");
  if (bytes != kernel.parameter_bytes) return refuse(CUDA_ERROR_INVALID_VALUE, "wrong size of arguments");
  if (!blocks.x || !blocks.y || !blocks.z || blocks.y > 65535 || blocks.z > 65535 || threads.z > 64 || !threads.x ||
      !threads.y || !threads.z || threads.x * threads.y * threads.z > kernel.most_threads)
    return refuse(CUDA_ERROR_INVALID_VALUE, "the grid or the block is out of range");
  if (declared + shared > sim::kStaticSharedBytes && (declared > sim::kStaticSharedBytes || shared > function->dynamic_shared))
    return refuse(CUDA_ERROR_INVALID_VALUE, "more shared memory than the kernel has opted in to");
  *grid = {&kernel, blocks, threads, shared, std::string((char *)extra[1], bytes), current()};
  return CUDA_SUCCESS;
}

CUresult describe(sim::Grid *grid, const CUDA_KERNEL_NODE_PARAMS &node) {
  return describe(grid, node.func, {node.gridDimX, node.gridDimY, node.gridDimZ},
                  {node.blockDimX, node.blockDimY, node.blockDimZ}, node.sharedMemBytes, node.kernelParams, node.extra);
}

// Of the nodes that may run, the one added last always does, so a missing dependency gives a wrong result.
void run_graph(const std::deque<CUgraphNode_st> &nodes) {
  std::vector<bool> done(nodes.size());
  const auto is_done = [&](size_t position) { return done[position]; };
  const auto may_run = [&](const CUgraphNode_st &node) {
    return !done[node.position] && std::all_of(node.after.begin(), node.after.end(), is_done);
  };
  for (size_t count = 0; count < nodes.size() && !fault.code; count++) {
    const CUgraphNode_st &node = *std::find_if(nodes.rbegin(), nodes.rend(), may_run);
    fault = sim::run(node.grid, order);
    done[node.position] = true;
  }
}

}  // namespace

#define LOCKED std::lock_guard<std::mutex> guard(lock)
#define IN_CONTEXT LOCKED; if (!current()) return CUDA_ERROR_INVALID_CONTEXT
#define GIVE(target, value) return *(target) = (value), CUDA_SUCCESS

extern "C" {

// For tests: set the order of threads, count allocations and launches, and take and clear the last fault's message.
void simSetOrder(int chosen) { order = sim::Order(chosen); }
int simLiveAllocations() { return live_allocations; }
void simCounts(Counts *target) { *target = counts; }
void simTakeFault(char *message, size_t room) {
  LOCKED;
  snprintf(message, room, "%s", fault.message.c_str());
  fault = {};
}

CUresult cuInit(unsigned) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int *version) { GIVE(version, 13000); }
CUresult cuGetErrorString(CUresult code, const char **text) {
  GIVE(text, code == fault.code ? fault.message.c_str() : code == CUDA_ERROR_NO_DEVICE ? "no device" : "refused");
}

CUresult cuDeviceGetCount(int *count) { GIVE(count, kDevices); }
CUresult cuDeviceGet(CUdevice *device, int index) {
  if (index < 0 || index >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  GIVE(device, index);
}
CUresult cuDeviceGetName(char *name, int room, CUdevice) { return snprintf(name, room, "Simulated GPU"), CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) { GIVE(bytes, sim::kMemoryBytes); }
CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice) { return *major = 9, *minor = 0, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  switch (which) {
#define HAS(name, number) case CU_DEVICE_ATTRIBUTE_##name: GIVE(value, number);
    HAS(COMPUTE_CAPABILITY_MAJOR, 9) HAS(COMPUTE_CAPABILITY_MINOR, 0) HAS(MULTIPROCESSOR_COUNT, 4) HAS(WARP_SIZE, 32)
    HAS(MAX_THREADS_PER_BLOCK, 1024) HAS(MAX_BLOCK_DIM_X, 1024) HAS(MAX_BLOCK_DIM_Y, 1024) HAS(MAX_BLOCK_DIM_Z, 64)
    HAS(MAX_GRID_DIM_X, 2147483647) HAS(MAX_GRID_DIM_Y, 65535) HAS(MAX_GRID_DIM_Z, 65535)
    HAS(MAX_SHARED_MEMORY_PER_BLOCK, sim::kStaticSharedBytes) HAS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, sim::kSharedBytes)
    HAS(MAX_REGISTERS_PER_BLOCK, 65536) HAS(MAX_THREADS_PER_MULTIPROCESSOR, 2048) HAS(L2_CACHE_SIZE, 50 << 20)
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { GIVE(context, primaries[device]); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { GIVE(&stack.entries[stack.depth++], context); }
CUresult cuCtxPopCurrent(CUcontext *context) {
  if (!stack.depth) return CUDA_ERROR_INVALID_CONTEXT;
  GIVE(context, stack.entries[--stack.depth]);
}
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *, unsigned, CUdevice device) {
  return cuCtxPushCurrent(*context = new CUctx_st{device});
}
CUresult cuCtxDetach(CUcontext context) { return cuCtxPopCurrent(&context); }
CUresult cuCtxGetCurrent(CUcontext *context) { GIVE(context, current()); }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; GIVE(device, current()->device); }
CUresult cuCtxSynchronize() { IN_CONTEXT; return counts.context_waits++, finish_context(); }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  IN_CONTEXT;
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  if (!(*address = sim::allocate(bytes, current()))) return CUDA_ERROR_OUT_OF_MEMORY;
  return live_allocations++, CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  finish_context();
  return sim::release(address) ? (live_allocations--, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
  LOCKED;
  const sim::Allocation *found = sim::find(address, 1);
  if (found && which == CU_POINTER_ATTRIBUTE_CONTEXT) GIVE((CUcontext *)value, found->context);
  if (found && which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) GIVE((int *)value, found->context->device);
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  return copy_in(to, from, bytes, stream);
}
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  return copy_out(to, from, bytes, stream);
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) { return cuMemcpyHtoDAsync(to, from, bytes, 0); }
CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) { return cuMemcpyDtoHAsync(to, from, bytes, 0); }

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  current()->streams.push_back(new CUstream_st{current(), !(flags & CU_STREAM_NON_BLOCKING)});
  GIVE(stream, current()->streams.back());
}
// Its work still runs. The real driver may crash if it is given the stream again.
CUresult cuStreamDestroy(CUstream stream) { LOCKED; GIVE(&stream->is_destroyed, true); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) { GIVE(context, resolve(stream)->context); }
CUresult cuStreamSynchronize(CUstream stream) { IN_CONTEXT; return finish(resolve(stream)->end()); }
CUresult cuStreamQuery(CUstream stream) { return cuStreamSynchronize(stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) { IN_CONTEXT; return enqueue(stream, {}, {event->mark}); }

CUresult cuEventCreate(CUevent *event, unsigned) { IN_CONTEXT; GIVE(event, new CUevent_st{}); }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  event->time = std::make_shared<Clock::time_point>();
  CUresult result = enqueue(stream, [time = event->time] { *time = Clock::now(); });
  event->mark = resolve(stream)->end();
  return result;
}
CUresult cuEventSynchronize(CUevent event) { LOCKED; return finish(event->mark); }
CUresult cuEventQuery(CUevent event) { return cuEventSynchronize(event); }
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  LOCKED;
  for (CUevent event : {start, end})
    if (!event->time || event->mark.stream->done < event->mark.count) return CUDA_ERROR_NOT_READY;
  GIVE(milliseconds, (std::chrono::duration<float, std::milli>(*end->time - *start->time).count()));
}

// An image names the shared library that the kernel was built into.
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *, void **values) {
  IN_CONTEXT;
  for (unsigned size = 1; size < count && size < 4; size += 2) values[size] = nullptr;  // PyCUDA's logs stay empty.
  const char *text = (const char *)image;
  void *library = strncmp(text, kImageTag, strlen(kImageTag)) ? nullptr : dlopen(text + strlen(kImageTag), RTLD_NOW);
  if (!library) return refuse(CUDA_ERROR_INVALID_IMAGE, dlerror() ?: "this image was not built for the simulator");
  GIVE(module, (new CUmod_st{{(const sim::Kernel *)dlsym(library, "sim_kernel"), current(), 0}}));
}
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return cuModuleLoadDataEx(module, image, 0, 0, 0); }
CUresult cuModuleUnload(CUmodule module) { IN_CONTEXT; return delete module, CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  if (strcmp(name, module->function.kernel->name)) return CUDA_ERROR_NOT_FOUND;
  GIVE(function, &module->function);
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  IN_CONTEXT;
  const sim::Kernel &kernel = *function->kernel;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) GIVE(value, kernel.most_threads);
  if (which == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) GIVE(value, kernel.shared_end - kernel.shared_begin);
  return CUDA_ERROR_INVALID_VALUE;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || unsigned(value) > sim::kSharedBytes)
    return CUDA_ERROR_INVALID_VALUE;
  GIVE(&function->dynamic_shared, value);
}

CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void **parameters, void **extra) {
  IN_CONTEXT;
  sim::Grid grid;
  if (CUresult refused = describe(&grid, function, {gx, gy, gz}, {bx, by, bz}, shared, parameters, extra)) return refused;
  counts.kernel_launches++;
  return enqueue(stream, [grid] { fault = sim::run(grid, order); });
}

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  LOCKED;
  if (flags) return CUDA_ERROR_INVALID_VALUE;
  counts.live_graphs++;
  GIVE(graph, new CUgraph_st{});
}
// The graph's memory stays, so that a later use of it or of its nodes can be refused.
CUresult cuGraphDestroy(CUgraph graph) {
  LOCKED;
  if (graph->is_destroyed) return refuse(CUDA_ERROR_INVALID_VALUE, "the graph is already destroyed");
  counts.live_graphs--;
  GIVE(&graph->is_destroyed, true);
}
CUresult cuGraphAddKernelNode(CUgraphNode *added, CUgraph graph, const CUgraphNode *dependencies, size_t count,
                              const CUDA_KERNEL_NODE_PARAMS *described) {
  IN_CONTEXT;
  if (graph->is_destroyed) return refuse(CUDA_ERROR_INVALID_VALUE, "the graph is destroyed");
  CUgraphNode_st node{graph, graph->nodes.size()};
  for (size_t i = 0; i < count; i++) {
    if (dependencies[i]->graph != graph || std::count(dependencies, dependencies + i, dependencies[i]))
      return refuse(CUDA_ERROR_INVALID_VALUE, "a dependency is in another graph, or is repeated");
    node.after.push_back(dependencies[i]->position);
  }
  if (CUresult refused = describe(&node.grid, *described)) return refused;
  GIVE(added, &graph->nodes.emplace_back(node));
}
CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  IN_CONTEXT;
  if (graph->is_destroyed || flags) return CUDA_ERROR_INVALID_VALUE;
  counts.live_graphs++;
  GIVE(executable, (new CUgraphExec_st{graph, current(), graph->nodes}));
}
CUresult cuGraphExecDestroy(CUgraphExec executable) { LOCKED; return counts.live_graphs--, delete executable, CUDA_SUCCESS; }
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *described) {
  IN_CONTEXT;
  if (node->graph != executable->source || node->graph->is_destroyed || node->position >= executable->nodes.size())
    return refuse(CUDA_ERROR_INVALID_VALUE, "the node is not in the graph that was instantiated");
  counts.node_updates++;
  return describe(&executable->nodes[node->position].grid, *described);
}
// A launch has the nodes as they are now, and follows the executable's last launch on any stream.
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  IN_CONTEXT;
  if (executable->context != current()) return refuse(CUDA_ERROR_INVALID_VALUE, "the graph is in another context");
  counts.graph_launches++;
  CUresult result = enqueue(stream, [nodes = executable->nodes] { run_graph(nodes); }, {executable->last_launch});
  executable->last_launch = resolve(stream)->end();
  return result;
}

// cuda-bindings finds every function here. Each is given only for the versions of CUDA in which it has this signature.
CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
#define ENTRY(name, since) {#name, (void *)&name, since}
  static const struct { const char *name; void *function; int since; } entries[] = {
      ENTRY(cuGetProcAddress, 12000), ENTRY(cuDriverGetVersion, 2020), ENTRY(cuModuleLoadData, 2000),
      ENTRY(cuModuleGetFunction, 2000), ENTRY(cuFuncSetAttribute, 9000), ENTRY(cuGraphCreate, 10000),
      ENTRY(cuGraphDestroy, 10000), ENTRY(cuGraphAddKernelNode, 12000), ENTRY(cuGraphInstantiateWithFlags, 11040),
      ENTRY(cuGraphExecDestroy, 10000), ENTRY(cuGraphExecKernelNodeSetParams, 12000), ENTRY(cuGraphLaunch, 10000)};
  *function = nullptr;
  for (const auto &entry : entries)
    if (!strcmp(symbol, entry.name) && version >= entry.since) *function = entry.function;
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

}
