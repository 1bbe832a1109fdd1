/* A stand-in for libnvidia-ml.so.1, for the real pynvml to call.
 *
 * Its answers are files in the folder STANDIN_NVML: "Count", say, or "3/Name" for the GPU of index 3.
 * A file that holds "!15" fails with that error, and a missing one means "not supported".
 * The types are those of nvml.h. standins.py writes the folder. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7 };

typedef uintptr_t device_t; /* the index plus one; 0 is the system */
typedef unsigned long long ull;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } pci_t;
typedef struct { ull total, free, used; } memory_t;
typedef struct { unsigned pid; ull memory; unsigned gpu_instance, compute_instance; } process_t;
typedef struct { unsigned id, scope; long long time, latency; int type, status; ull value; } field_t;
typedef struct { unsigned char cluster[16]; int status; unsigned clique; unsigned char state; } fabric_t;

static char answer[512];

static int ask(device_t device, const char *name) {
  char path[4096];
  if (device) snprintf(path, sizeof path, "%s/%d/%s", getenv("STANDIN_NVML"), (int)device - 1, name);
  else snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_NVML"), name);
  FILE *file = fopen(path, "r");
  if (!file) return NOT_SUPPORTED;
  answer[fread(answer, 1, sizeof answer - 1, file)] = 0;
  fclose(file);
  return answer[0] == '!' ? atoi(answer + 1) : SUCCESS;
}

#define ASK(device, name) do { int status = ask(device, name); if (status) return status; } while (0)
#define SCAN(device, name, ...) ASK(device, name); sscanf(answer, __VA_ARGS__); return SUCCESS
#define COPY(device, name) ASK(device, name); snprintf(text, size, "%s", answer); return SUCCESS
#define NUMBER(name) int nvmlDeviceGet##name(device_t gpu, unsigned *value) { SCAN(gpu, #name, "%u", value); }
#define BITS(name) int nvmlDeviceGet##name(device_t gpu, ull *value) { SCAN(gpu, #name, "%llu", value); }
#define TEXT(name) int nvmlDeviceGet##name(device_t gpu, char *text, unsigned size) { COPY(gpu, #name); }

TEXT(Name) TEXT(UUID) TEXT(Serial)
NUMBER(ComputeMode) NUMBER(RetiredPagesPendingStatus) NUMBER(PcieReplayCounter)
NUMBER(MaxPcieLinkWidth) NUMBER(CurrPcieLinkWidth) NUMBER(MaxPcieLinkGeneration) NUMBER(CurrPcieLinkGeneration)
BITS(CurrentClocksEventReasons) BITS(CurrentClocksThrottleReasons)

int nvmlInitWithFlags(unsigned flags) { return ask(0, "Init"); }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { COPY(0, "DriverVersion"); }
int nvmlDeviceGetCount_v2(unsigned *count) { SCAN(0, "Count", "%u", count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device_t *gpu) {
  *gpu = index + 1;
  return ask(*gpu, "Handle");
}

int nvmlDeviceGetHandleByUUID(const char *uuid, device_t *gpu) {
  for (*gpu = 1; ask(*gpu, "Handle") != NOT_SUPPORTED; ++*gpu)
    if (ask(*gpu, "UUID") == SUCCESS && strcmp(answer, uuid) == 0) return SUCCESS;
  return NOT_FOUND;
}

int nvmlDeviceGetPciInfo_v3(device_t gpu, pci_t *pci) {
  SCAN(gpu, "PciInfo", "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
}

int nvmlDeviceGetMemoryInfo(device_t gpu, memory_t *memory) {
  SCAN(gpu, "MemoryInfo", "%llu %llu", &memory->total, &memory->used);
}

int nvmlDeviceGetMigMode(device_t gpu, unsigned *now, unsigned *pending) { SCAN(gpu, "MigMode", "%u", now); }
int nvmlDeviceGetTemperature(device_t gpu, int sensor, unsigned *value) { SCAN(gpu, "Temperature", "%u", value); }

int nvmlDeviceGetTotalEccErrors(device_t gpu, int uncorrected, int aggregate, ull *count) {
  const char *names[2][2] = {{"EccCorrected", "EccCorrectedEver"}, {"EccUncorrected", "EccUncorrectedEver"}};
  SCAN(gpu, names[!!uncorrected][!!aggregate], "%llu", count);
}

int nvmlDeviceGetRemappedRows(device_t gpu, unsigned *correctable, unsigned *not, unsigned *pending, unsigned *failed) {
  SCAN(gpu, "RemappedRows", "%u %u %u %u", correctable, not, pending, failed);
}

int nvmlDeviceGetGpuFabricInfo(device_t gpu, fabric_t *fabric) {
  SCAN(gpu, "FabricInfo", "%hhu %d", &fabric->state, &fabric->status);
}

int nvmlDeviceGetNvLinkState(device_t gpu, unsigned link, unsigned *active) {
  ASK(gpu, "NvLinks"); /* a digit for each link */
  if (link >= strlen(answer)) return INVALID_ARGUMENT;
  *active = answer[link] == '1';
  return SUCCESS;
}

int nvmlDeviceGetFieldValues(device_t gpu, int count, field_t *fields) {
  for (field_t *field = fields; field < fields + count; field++) {
    char name[32];
    snprintf(name, sizeof name, "Field%u", field->id);
    field->status = ask(gpu, name);
    field->value = field->status ? 1 : strtoull(answer, NULL, 10); /* on failure the value is undefined */
  }
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(device_t gpu, unsigned *count, process_t *processes) {
  ASK(gpu, "Processes"); /* pairs of a pid and its bytes */
  unsigned room = *count;
  process_t process = {0};
  int length;
  *count = 0;
  for (char *rest = answer; sscanf(rest, "%u %llu%n", &process.pid, &process.memory, &length) == 2; rest += length)
    if (++*count <= room) processes[*count - 1] = process;
  return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
