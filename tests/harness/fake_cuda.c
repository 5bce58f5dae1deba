// As much of libcuda as Triton calls. It runs nothing, and shows each launch's parameters to a callback.
#include <stdint.h>
#include <string.h>

#define NO_EFFECT(name) int name() { return 0; }
enum { INVALID_CONTEXT = 201 };

static __thread void *context;
void (*on_launch)(const unsigned *config, const char *name, void **parameters);

NO_EFFECT(cuInit)
NO_EFFECT(cuCtxGetLimit)
NO_EFFECT(cuCtxSetLimit)
NO_EFFECT(cuFuncSetAttribute)
NO_EFFECT(cuFuncSetCacheConfig)
NO_EFFECT(cuModuleUnload)
NO_EFFECT(cuStreamIsCapturing)

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuGetErrorString(int code, const char **text) { *text = "invalid device context"; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuCtxGetCurrent(void **current) { *current = context; return 0; }
int cuCtxSetCurrent(void *current) { context = current; return 0; }
int cuDevicePrimaryCtxRetain(void **primary, int device) { *primary = (void *)1; return 0; }
int cuModuleLoadData(void **module, const void *image) { *module = (void *)1; return 0; }
int cuModuleGetFunction(char **function, void *module, const char *name) { *function = strdup(name); return 0; }
int cuPointerGetAttribute(uint64_t *address, int attribute, uint64_t given) { *address = given; return 0; }

// Triton needs an H100's shared memory of the one, and its most threads, attribute 0, of the other.
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 232448; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = attribute ? 0 : 1024; return 0; }

// A map holds its address, then its innermost sizes and its first stride in bytes.
int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, uint64_t address, uint64_t *sizes, uint64_t *strides) {
  uint64_t fields[16] = {address, sizes[0], rank > 1 ? sizes[1] : 1, strides[0]};
  memcpy(map, fields, sizeof fields);
  return context ? 0 : INVALID_CONTEXT;
}

int cuLaunchKernelEx(const unsigned *config, const char *function, void **parameters, void **extra) {
  if (on_launch) on_launch(config, function, parameters);
  return context ? 0 : INVALID_CONTEXT;
}
