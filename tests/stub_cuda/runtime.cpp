// The CUDA runtime and cuBLAS of a GPU that computes nothing, to be preloaded under torch's real CUDA build.
//
// Kernels do not run, and whatever is read back is zero. These rules of CUDA are modelled:
//   - device memory is finite, and the host cannot touch it;
//   - a launch needs a valid grid;
//   - a wait, a free, or work on another stream spoils a capture;
//   - a graph whose cuBLAS workspace has been freed faults when it is launched;
//   - after a fault, every call fails.
#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>

#include "card.h"

namespace {

constexpr int MULTIPROCESSORS = 128;
constexpr int MOST_THREADS = 1024;
constexpr int MOST_BLOCKS = 65535;  // along y and z
constexpr float TICK_MS = 0.001;    // each piece of work moves the clock by this, whatever it is

struct Allocation {
    size_t bytes;
    long serial;  // an address may be handed out again
};

struct Graph {
    size_t nodes = 0;
    std::set<long> workspaces;  // their serials
};

struct Capture {
    Graph* graph = nullptr;
    cudaStream_t stream = nullptr;
    unsigned long long id = 0;
    bool spoiled = false;
};

struct Gpu {
    std::map<const char*, Allocation> memory;
    std::set<long> live;
    size_t used_bytes = 0;
    long allocations = 0;
    long ticks = 0;
    Capture capture;
    cudaError_t fault = cudaSuccess;
};

struct Blas {
    cudaStream_t stream = nullptr;
    const void* workspace = nullptr;
};

struct Launch {
    dim3 grid;
    dim3 block;
    size_t shared_bytes;
    cudaStream_t stream;
};

Gpu& gpu = *new Gpu;  // never destroyed, since torch frees memory as the process exits
thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
thread_local Launch configured;

cudaError_t fail(cudaError_t error) { return last_error = error; }

template <typename T, typename V>
cudaError_t give(T* result, V value) {
    *result = (T)value;
    return cudaSuccess;
}

const Allocation* holding(const void* pointer) {
    const char* address = static_cast<const char*>(pointer);
    auto found = gpu.memory.upper_bound(address);
    if (found == gpu.memory.begin()) return nullptr;
    --found;
    return address < found->first + found->second.bytes ? &found->second : nullptr;
}

cudaError_t wait() {
    if (gpu.fault) return fail(gpu.fault);
    if (!gpu.capture.graph) return cudaSuccess;
    gpu.capture.spoiled = true;
    return fail(cudaErrorStreamCaptureUnsupported);
}

cudaError_t enqueue(cudaStream_t stream) {
    if (gpu.fault) return fail(gpu.fault);
    if (!gpu.capture.graph) {
        gpu.ticks++;
        return cudaSuccess;
    }
    if (stream != gpu.capture.stream) return wait();
    if (gpu.capture.spoiled) return fail(cudaErrorStreamCaptureInvalidated);
    gpu.capture.graph->nodes++;
    return cudaSuccess;
}

cudaError_t launch(dim3 grid, dim3 block, cudaStream_t stream) {
    bool is_empty = !grid.x || !grid.y || !grid.z;
    bool is_large = std::max(grid.y, grid.z) > MOST_BLOCKS || block.x * block.y * block.z > MOST_THREADS;
    return is_empty || is_large ? fail(cudaErrorInvalidConfiguration) : enqueue(stream);
}

cublasStatus_t multiply(cudaStream_t stream, const void* workspace) {
    if (enqueue(stream)) return CUBLAS_STATUS_EXECUTION_FAILED;
    const Allocation* held = holding(workspace);
    if (gpu.capture.graph && held) gpu.capture.graph->workspaces.insert(held->serial);
    return CUBLAS_STATUS_SUCCESS;
}

size_t shared_bytes() {
    int capability = card::capability();
    return (capability < 80 ? 64 : capability == 80 ? 163 : capability == 90 ? 227 : 99) << 10;
}

}  // namespace

// Under its own name in the library, whatever the header says of its arguments.
#define DEFINE(name, ...) \
    int stub_##name(__VA_ARGS__) __asm__(#name); \
    int stub_##name(__VA_ARGS__)
#define SUCCEEDS(name) DEFINE(name) { return 0; }
#define MULTIPLIES(name) DEFINE(name, Blas* blas) { return multiply(blas->stream, blas->workspace); }

extern "C" {

// For tests: what a kernel that reads out of bounds does, and what a new process would.
void stub_fault() { gpu.fault = cudaErrorIllegalAddress; }

void stub_recover() {
    gpu.fault = cudaSuccess;
    last_error = cudaSuccess;
}

// Errors.

cudaError_t cudaPeekAtLastError() { return gpu.fault ? gpu.fault : last_error; }

cudaError_t cudaGetLastError() {
    cudaError_t error = cudaPeekAtLastError();
    last_error = cudaSuccess;
    return error;
}

// Devices.

cudaError_t cudaGetDeviceCount(int* count) {
    if (card::driver_version() / 1000 < CUDART_VERSION / 1000) return fail(cudaErrorInsufficientDriver);
    return give(count, card::count());
}

cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaSetDevice(int device) { return give(&current_device, device); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, card::driver_version()); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
    *p = {};
    std::snprintf(p->name, sizeof p->name, "%s", card::name());
    p->major = card::capability() / 10;
    p->minor = card::capability() % 10;
    p->totalGlobalMem = card::memory_bytes();
    p->l2CacheSize = 32 << 20;
    p->multiProcessorCount = MULTIPROCESSORS;
    p->warpSize = 32;
    p->maxThreadsPerBlock = MOST_THREADS;
    p->maxThreadsPerMultiProcessor = MOST_THREADS;
    p->maxBlocksPerMultiProcessor = 16;
    p->regsPerBlock = 64 << 10;
    p->regsPerMultiprocessor = 64 << 10;
    p->sharedMemPerBlock = 48 << 10;
    p->sharedMemPerBlockOptin = shared_bytes();
    p->sharedMemPerMultiprocessor = shared_bytes();
    for (int axis = 0; axis < 3; axis++) {
        p->maxGridSize[axis] = axis ? MOST_BLOCKS : INT32_MAX;
        p->maxThreadsDim[axis] = axis < 2 ? MOST_THREADS : 64;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return give(value, card::capability() / 10);
        case cudaDevAttrComputeCapabilityMinor: return give(value, card::capability() % 10);
        case cudaDevAttrMultiProcessorCount: return give(value, MULTIPROCESSORS);
        case cudaDevAttrWarpSize: return give(value, 32);
        case cudaDevAttrMaxThreadsPerBlock:
        case cudaDevAttrMaxThreadsPerMultiProcessor: return give(value, MOST_THREADS);
        case cudaDevAttrMaxGridDimX: return give(value, INT32_MAX);
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return give(value, MOST_BLOCKS);
        case cudaDevAttrMaxSharedMemoryPerBlock: return give(value, 48 << 10);
        case cudaDevAttrMaxSharedMemoryPerBlockOptin:
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return give(value, shared_bytes());
        default:
            std::fprintf(stderr, "the stub has no device attribute %d\n", attribute);
            return fail(cudaErrorInvalidValue);
    }
}

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
    if (gpu.used_bytes + bytes > card::memory_bytes()) return fail(cudaErrorMemoryAllocation);
    *pointer = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    gpu.memory[static_cast<char*>(*pointer)] = {bytes, ++gpu.allocations};
    gpu.live.insert(gpu.allocations);
    gpu.used_bytes += bytes;
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    if (!pointer) return cudaSuccess;
    if (cudaError_t error = wait()) return error;
    Allocation freed = gpu.memory.at(static_cast<char*>(pointer));
    munmap(pointer, freed.bytes);
    gpu.memory.erase(static_cast<char*>(pointer));
    gpu.live.erase(freed.serial);
    gpu.used_bytes -= freed.bytes;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
    *total_bytes = card::memory_bytes();
    return give(free_bytes, *total_bytes - gpu.used_bytes);
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return give(pointer, std::calloc(bytes, 1)); }

cudaError_t cudaFreeHost(void* pointer) {
    std::free(pointer);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
    *attributes = {};
    attributes->type = holding(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void*, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
    if (!holding(to)) std::memset(to, 0, bytes);
    return enqueue(stream);
}

cudaError_t cudaMemcpy(void* to, const void*, size_t bytes, cudaMemcpyKind) {
    if (!holding(to)) std::memset(to, 0, bytes);
    return wait();
}

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return enqueue(stream); }

// Streams and events.

cudaError_t cudaDeviceSynchronize() { return wait(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return give(stream, new char); }
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return give(stream, new char); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return give(stream, new char); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give(event, new long); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return give((long*)event, ++gpu.ticks); }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t s, unsigned) { return cudaEventRecord(event, s); }

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
    return give(ms, TICK_MS * (*(long*)end - *(long*)start));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    return give(greatest, -3);
}

SUCCEEDS(cudaEventDestroy)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)

// Graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    gpu.capture = {new Graph, stream, gpu.capture.id + 1};
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    if (!gpu.capture.graph || stream != gpu.capture.stream) return give(status, cudaStreamCaptureStatusNone);
    return give(status, gpu.capture.spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    if (id) *id = gpu.capture.id;
    if (graph) *graph = (cudaGraph_t)gpu.capture.graph;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
    *graph = gpu.capture.spoiled ? nullptr : (cudaGraph_t)gpu.capture.graph;
    gpu.capture.graph = nullptr;
    return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
    return give(count, ((Graph*)graph)->nodes);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
    return give(runnable, graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
    const Graph& graph = *(Graph*)runnable;
    for (long serial : graph.workspaces) {
        if (!gpu.live.count(serial)) stub_fault();
    }
    gpu.ticks += graph.nodes;
    return enqueue(stream);
}

SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

// Kernels. nvcc turns a launch into these calls.

DEFINE(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configured = {grid, block, shared, stream};
    return 0;
}

DEFINE(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
    *grid = configured.grid;
    *block = configured.block;
    *shared = configured.shared_bytes;
    return give(stream, configured.stream);
}

DEFINE(__cudaGetKernel, const void** kernel, const void* function) { return give(kernel, function); }

DEFINE(__cudaLaunchKernel, void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
    return launch(grid, block, stream);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
    return launch(grid, block, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
    return launch(config->gridDim, config->blockDim, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->ptxVersion = card::capability();
    attributes->binaryVersion = card::capability();
    attributes->maxThreadsPerBlock = MOST_THREADS;
    attributes->numRegs = 32;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    return give(blocks, 1);
}

SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)

// cuBLAS.

DEFINE(cublasCreate_v2, Blas** blas) {
    *blas = new Blas;
    return wait() ? CUBLAS_STATUS_NOT_INITIALIZED : CUBLAS_STATUS_SUCCESS;
}

DEFINE(cublasSetStream_v2, Blas* blas, cudaStream_t stream) { return give(&blas->stream, stream); }
DEFINE(cublasSetWorkspace_v2, Blas* blas, void* workspace) { return give(&blas->workspace, workspace); }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t*,
                                              int* found) {
    *found = 1;
    return card::lacks_cublaslt() ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*, cublasLtMatrixLayout_t,
                              const void*, cublasLtMatrixLayout_t, const void*, const void*, cublasLtMatrixLayout_t,
                              void*, cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*, void* workspace, size_t,
                              cudaStream_t stream) {
    return multiply(stream, workspace);
}

MULTIPLIES(cublasDotEx)
MULTIPLIES(cublasGemmEx)
MULTIPLIES(cublasGemmStridedBatchedEx)
MULTIPLIES(cublasSdot_v2)
MULTIPLIES(cublasSgemm_v2)
MULTIPLIES(cublasSgemmEx)
MULTIPLIES(cublasSgemmStridedBatched)
MULTIPLIES(cublasSgemv_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
}
