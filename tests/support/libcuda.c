/* As much of NVIDIA's driver as Triton calls, for an H100 that reports its launches and runs none. */
#include <stdint.h>

typedef void (*Listener)(unsigned *config, uintptr_t function, void **parameters);
static Listener listener;
static uintptr_t handles;

void listen(Listener function) { listener = function; }

int cuLaunchKernelEx(unsigned *config, uintptr_t function, void **parameters, void **extra) {
  if (listener) listener(config, function, parameters);
  return 0;
}

int cuModuleLoadData(uintptr_t *module, void *image) { return *module = ++handles, 0; }
int cuModuleGetFunction(uintptr_t *function, uintptr_t module, char *name) { return *function = module, 0; }
int cuCtxGetCurrent(uintptr_t *context) { return *context = 1, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuPointerGetAttribute(uintptr_t *value, int name, uintptr_t pointer) { return *value = pointer, 0; }
int cuGetErrorString(int error, const char **text) { return *text = "stand-in", 0; }

enum { MAX_THREADS_PER_BLOCK = 0, MULTIPROCESSOR_COUNT = 16, MAX_SHARED_MEMORY_OPTIN = 97 };

int cuFuncGetAttribute(int *value, int name, uintptr_t function) {
  return *value = name == MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

int cuDeviceGetAttribute(int *value, int name, int device) {
  return *value = name == MAX_SHARED_MEMORY_OPTIN ? 232448 : name == MULTIPROCESSOR_COUNT ? 132 : 0, 0;
}

#define IGNORED(name) int name() { return 0; }
IGNORED(cuCtxGetDevice) IGNORED(cuCtxGetLimit) IGNORED(cuCtxSetCurrent) IGNORED(cuCtxSetLimit)
IGNORED(cuDevicePrimaryCtxRetain) IGNORED(cuDriverGetVersion) IGNORED(cuFuncSetAttribute)
IGNORED(cuFuncSetCacheConfig) IGNORED(cuModuleUnload) IGNORED(cuStreamIsCapturing)
