/* A stand-in for libcuda.so.1 that never starts, and tells who tried.
 *
 * cuInit appends the pids of the caller and its parent to the file STANDIN_CUDA_LOG, and fails with the error
 * STANDIN_CUDA_ERROR. STANDIN_CUDA_VERSION is the driver's version.
 * STANDIN_CUDA_DEVICE<n> is the device of that ordinal: its UUID in 32 hex digits, then its PCI address. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };

static int setting(const char *name, int otherwise) {
  const char *value = getenv(name);
  return value ? atoi(value) : otherwise;
}

int cuInit(unsigned flags) {
  const char *path = getenv("STANDIN_CUDA_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (log) {
    fprintf(log, "%d %d\n", getpid(), getppid());
    fclose(log);
  }
  return setting("STANDIN_CUDA_ERROR", NO_DEVICE);
}

int cuDriverGetVersion(int *version) {
  *version = setting("STANDIN_CUDA_VERSION", 13000);
  return SUCCESS;
}

static const char *described(int ordinal) {
  char name[64];
  snprintf(name, sizeof name, "STANDIN_CUDA_DEVICE%d", ordinal);
  return getenv(name);
}

int cuDeviceGet(int *device, int ordinal) {
  *device = ordinal;
  return described(ordinal) ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
  for (int i = 0; i < 16; i++) sscanf(described(device) + 2 * i, "%2hhx", uuid + i);
  return SUCCESS;
}

int cuDeviceGetPCIBusId(char *address, int size, int device) {
  snprintf(address, size, "%s", described(device) + 32);
  return SUCCESS;
}

static int refuse(void) { return NOT_INITIALIZED; }

/* The CUDA runtime finds every entry point through these two, even these two. */
int cuGetProcAddress(const char *symbol, void **entry, int version, unsigned long long flags);

int cuGetProcAddress_v2(const char *symbol, void **entry, int version, unsigned long long flags, int *found) {
  const struct { const char *symbol; void *entry; } entries[] = {
      {"cuInit", cuInit},
      {"cuDriverGetVersion", cuDriverGetVersion},
      {"cuGetProcAddress", version < 12000 ? (void *)cuGetProcAddress : (void *)cuGetProcAddress_v2},
  };
  *entry = refuse;
  for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
    if (strcmp(symbol, entries[i].symbol) == 0) *entry = entries[i].entry;
  if (found) *found = SUCCESS;
  return SUCCESS;
}

int cuGetProcAddress(const char *symbol, void **entry, int version, unsigned long long flags) {
  return cuGetProcAddress_v2(symbol, entry, version, flags, NULL);
}
