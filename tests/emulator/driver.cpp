// Stands in for NVIDIA's driver and NVRTC, and describes an H100. "Machine code" is the source,
// which COMPILER turns into a library in FOLDER when the kernel first runs.
//
// A stream's work waits until the stream is synchronised, so reading a result early, or rewriting
// pinned memory that is still to be sent, gives wrong results here every time. Each allocation ends
// at a page that cannot be touched.

#include <dlfcn.h>
#include <malloc.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "block.h"

namespace {

enum Status { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2 };
constexpr size_t DEVICE_BYTES = 80ul << 30, PAGE = 4096;

using Work = std::vector<std::function<void()>>;

struct Stream {
    Work queued;
    Work* captured = nullptr;
    size_t done = 0;
};

struct Event {
    Stream* stream = nullptr;
    size_t count = 0;
};

struct Kernel {
    std::string source;
    unsigned shared_limit = 0;
    void* library = nullptr;
};

struct LaunchConfig {
    Dim grid, block;
    unsigned shared_bytes;
    Stream* stream;
};

struct Allocation {
    size_t bytes;
    bool is_pinned;
};

std::recursive_mutex lock;
std::map<char*, Allocation> allocations;
size_t bytes_used;
const Kernel* running;
thread_local void* context;

// Runs a stream's work until `count` pieces of it are done, or all.
int run_until(Stream* stream, size_t count) {
    std::lock_guard held(lock);
    auto next = stream->queued.begin();
    for (; next != stream->queued.end() && stream->done < count; stream->done++) (*next++)();
    return stream->queued.erase(stream->queued.begin(), next), OK;
}

std::string path_of(const Kernel& kernel) { return FOLDER "/" + std::to_string(std::hash<std::string>()(kernel.source)); }

void* symbol(Kernel& kernel, const char* name) {
    if (!kernel.library) {
        std::string source = path_of(kernel) + ".cu", library = path_of(kernel) + ".so";
        if (access(library.c_str(), R_OK)) {
            std::ofstream(source) << kernel.source;
            if (system((COMPILER " '" + source + "' '" + library + "'").c_str())) fail("it does not compile");
        }
        if (!(kernel.library = dlopen(library.c_str(), RTLD_NOW))) fail(dlerror());
    }
    return dlsym(kernel.library, name);
}

const Allocation* holding(const void* start, size_t bytes) {
    std::lock_guard held(lock);
    auto found = allocations.upper_bound((char*)start);
    if (found == allocations.begin()) return nullptr;
    found--;
    return (char*)start + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

int allocate(char** address, size_t bytes, bool is_pinned) {
    std::lock_guard held(lock);
    if (!is_pinned && bytes_used + bytes > DEVICE_BYTES) return OUT_OF_MEMORY;
    size_t usable = round_up(bytes, PAGE);
    char* start = (char*)mmap(nullptr, usable + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    mprotect(start + usable, PAGE, PROT_NONE);
    *address = start + usable - round_up(bytes, 256);
    allocations[*address] = {bytes, is_pinned};
    bytes_used += is_pinned ? 0 : bytes;
    return OK;
}

int release(char* address) {
    std::lock_guard held(lock);
    auto [bytes, is_pinned] = allocations.extract(address).mapped();
    bytes_used -= is_pinned ? 0 : bytes;
    return munmap(address - (size_t)address % PAGE, round_up(bytes, PAGE) + PAGE);
}

int queue(Stream* stream, std::function<void()> work) {
    std::lock_guard held(lock);
    (stream->captured ? *stream->captured : stream->queued).push_back(std::move(work));
    return OK;
}

int copy(void* to, const void* from, size_t bytes, Stream* stream) {
    return queue(stream, [=] { memcpy(to, from, bytes); });
}

}  // namespace

void fail(const char* cause) {
    if (running) fprintf(stderr, "%s.cu, block (%u, %u, %u), thread %u: ", path_of(*running).c_str(), blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x);
    fprintf(stderr, "%s\n", cause);
    _exit(70);
}

extern "C" {

int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuDeviceGetCount(int* count) { return *count = 1, OK; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetName(char* name, int room, int) { return snprintf(name, room, "Emulated H100"), OK; }
int cuDeviceGetAttribute(int* value, int which, int) {
    enum { MULTIPROCESSORS = 16, MAJOR = 75, SHARED_OPT_IN = 97 };
    return *value = which == MULTIPROCESSORS ? 132 : which == MAJOR ? 9 : which == SHARED_OPT_IN ? SHARED_BYTES : 0, OK;
}
int cuGetErrorName(int, const char** text) { return *text = "CUDA_ERROR", OK; }
int cuGetErrorString(int status, const char** text) { return *text = status == OUT_OF_MEMORY ? "out of memory" : "invalid value", OK; }

int cuDevicePrimaryCtxRetain(void** primary, int) { return *primary = &lock, OK; }
int cuDevicePrimaryCtxRelease_v2(int) { return OK; }
int cuCtxGetCurrent(void** current) { return *current = context, OK; }
int cuCtxSetCurrent(void* current) { return context = current, OK; }
int cuCtxSynchronize() { return OK; }

int cuStreamCreate(Stream** stream, unsigned) { return *stream = new Stream, OK; }
int cuStreamSynchronize(Stream* stream) { return run_until(stream, -1); }
int cuStreamDestroy_v2(Stream* stream) { return delete stream, OK; }

// An event is a count of its stream's work. What is queued behind it has not run when it is passed.
int cuEventCreate(Event** event, unsigned) { return *event = new Event, OK; }
int cuEventRecord(Event* event, Stream* stream) {
    std::lock_guard held(lock);
    return *event = {stream, stream->done + stream->queued.size()}, OK;
}
int cuEventSynchronize(Event* event) { return event->stream ? run_until(event->stream, event->count) : OK; }
int cuEventDestroy_v2(Event* event) { return delete event, OK; }

int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = DEVICE_BYTES - bytes_used, *total = DEVICE_BYTES, OK; }
int cuMemAlloc_v2(char** address, size_t bytes) { return context ? allocate(address, bytes, false) : INVALID_VALUE; }
int cuMemHostAlloc(char** address, size_t bytes, unsigned) { return allocate(address, bytes, true); }
int cuMemFree_v2(char* address) { return release(address); }
int cuMemFreeHost(char* address) { return release(address); }
// The backend only clears what it has just allocated. Those pages are zero, and take no memory yet.
int cuMemsetD8Async(char* to, unsigned char value, size_t bytes, Stream*) { return !value && holding(to, bytes) ? OK : INVALID_VALUE; }
int cuMemcpyAsync(char* to, char* from, size_t bytes, Stream* stream) {
    return holding(to, bytes) && holding(from, bytes) ? copy(to, from, bytes, stream) : INVALID_VALUE;
}
int cuMemcpyDtoHAsync_v2(char* to, char* from, size_t bytes, Stream* stream) {
    return holding(from, bytes) ? copy(to, from, bytes, stream) : INVALID_VALUE;
}
int cuMemcpyHtoDAsync_v2(char* to, const char* from, size_t bytes, Stream* stream) {
    if (!bytes) return OK;
    if (!holding(to, bytes)) return INVALID_VALUE;
    if (holding(from, bytes)) return copy(to, from, bytes, stream);
    return queue(stream, [to, sent = std::string(from, bytes)] { memcpy(to, sent.data(), sent.size()); });
}

int cuModuleLoadData(Kernel** module, const char* image) { return *module = new Kernel{image}, OK; }
int cuModuleGetFunction(Kernel** function, Kernel* module, const char*) { return *function = module, OK; }
int cuFuncSetAttribute(Kernel* function, int, unsigned bytes) { return function->shared_limit = bytes, bytes <= SHARED_BYTES ? OK : INVALID_VALUE; }
int cuModuleUnload(Kernel* module) { return delete module, OK; }

int cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, char** parameters, void**) {
    auto [grid, block, shared_bytes, stream] = *config;
    if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || block.x > 1024 || shared_bytes > kernel->shared_limit) return INVALID_VALUE;
    // Their size is not known before the kernel is compiled, and many never are.
    std::string arguments(parameters[0], malloc_usable_size(parameters[0]));
    return queue(stream, [=, config = *config]() mutable {
        running = kernel;
        if (((size_t(*)())symbol(*kernel, "argument_bytes"))() > arguments.size()) fail("it was given too few arguments");
        struct sigaction own = {}, access, trap;
        own.sa_handler = [](int signal) { fail(signal == SIGSEGV ? "an address is out of bounds" : "an address is misaligned"); };
        sigaction(SIGSEGV, &own, &access), sigaction(SIGILL, &own, &trap);
        void* first = arguments.data();
        run_grid((void (*)(void**))symbol(*kernel, "enter"), &first, config.grid, config.block, config.shared_bytes);
        sigaction(SIGSEGV, &access, nullptr), sigaction(SIGILL, &trap, nullptr);
        running = nullptr;
    });
}

int cuStreamBeginCapture_v2(Stream* stream, int) { return stream->captured = new Work, OK; }
int cuStreamEndCapture(Stream* stream, Work** graph) { return *graph = stream->captured, stream->captured = nullptr, OK; }
int cuGraphInstantiateWithFlags(Work** executable, Work* graph, unsigned long long) { return *executable = new Work(*graph), OK; }
int cuGraphDestroy(Work* graph) { return delete graph, OK; }
int cuGraphExecDestroy(Work* executable) { return delete executable, OK; }
int cuGraphLaunch(Work* executable, Stream* stream) {
    return queue(stream, [=] { for (auto& work : *executable) work(); });
}

int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 99, OK; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, OK; }
int nvrtcGetSupportedArchs(int* architectures) { return *architectures = 90, OK; }
int nvrtcCreateProgram(std::string** program, const char* source, ...) { return *program = new std::string(source), OK; }
int nvrtcCompileProgram(std::string* program, ...) { return program->insert(0, "#define __CUDA_ARCH__ 900\n"), OK; }
int nvrtcDestroyProgram(std::string** program) { return delete *program, OK; }
int nvrtcGetProgramLogSize(std::string*, size_t* size) { return *size = 0, OK; }
int nvrtcGetProgramLog(std::string*, char*) { return OK; }
int nvrtcGetCUBINSize(std::string* program, size_t* size) { return *size = program->size() + 1, OK; }
int nvrtcGetCUBIN(std::string* program, char* image) { return strcpy(image, program->c_str()), OK; }
}
