/* A stand-in for libnvidia-ml.so.1, after nvml.h, driven by the files in $STANDIN_GPU:
 *   cards      a line a device: UUID PCI_DEVICE MAJOR MINOR MEMORY_MIB HAS_ENERGY_COUNTER NAME
 *              MIG slices come after all cards
 *   driver     its version
 *   facts-UUID lines of KEY NUMBER. A query whose key is missing is not supported
 *   computing-UUID, drawing-UUID   a line a process: PID MIB
 *   curve-UUID a line for each change of an engine's: MONOTONIC_SECONDS WATTS MIB THROTTLE_MASK
 *              Its memory is added to the card's. At 0 W it has ended
 *   lost       if it exists, every query fails with the error code that it holds
 * The functions that are not here are missing, as in an older driver. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef unsigned long long u64;
typedef struct { char uuid[64], name[96]; unsigned device, major, minor, mib, counter; } Card;
typedef struct { double watts, joules, busy_s; u64 mib, throttle; } State;
typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } Process;
enum { INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7 };
enum { MOST = 16 };
static Card cards[MOST];
static unsigned count, whole;

static FILE *open_file(const char *name, const char *suffix) {
    char path[1024];
    snprintf(path, sizeof path, "%s/%s%s", getenv("STANDIN_GPU"), name, suffix);
    return fopen(path, "r");
}

static int lost(void) {
    int code = 0;
    FILE *file = open_file("lost", "");
    if (file) { if (fscanf(file, "%d", &code) != 1) code = 0; fclose(file); }
    return code;
}

/* -1 where there is none. */
static double fact(const Card *card, const char *wanted) {
    char key[64];
    double value, found = -1;
    FILE *file = open_file("facts-", card->uuid);
    while (file && fscanf(file, "%63s %lf", key, &value) == 2)
        if (!strcmp(key, wanted)) found = value;
    if (file) fclose(file);
    return found;
}

static int is_slice(const Card *card) { return card - cards >= whole; }

static State state(const Card *card, double ago) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    double end = clock.tv_sec + clock.tv_nsec / 1e9 - ago, since = 0, at, watts;
    double resting = fact(card, "watts");
    State now = {0};
    FILE *file = open_file("curve-", card->uuid);
    for (u64 mib, throttle;; since = at, now.watts = watts, now.mib = mib, now.throttle = throttle) {
        int more = file && fscanf(file, "%lf %lf %llu %llu", &at, &watts, &mib, &throttle) == 4 && at < end;
        double seconds = (more ? at : end) - since;
        now.joules += (now.watts ? now.watts : resting) * seconds;
        if (now.watts) now.busy_s += seconds;
        if (!more) break;
    }
    if (file) fclose(file);
    if (!now.watts) now.watts = resting, now.throttle = fact(card, "throttle");
    now.mib += fact(card, "used_mib");
    return now;
}

/* From Ampere on, power is the mean of the last second. So is the load. */
static double power(const Card *c) {
    return c->major < 8 ? state(c, 0).watts : state(c, 0).joules - state(c, 1).joules;
}
static unsigned busy(const Card *c) {
    double share = state(c, 0).busy_s - state(c, 1).busy_s, resting = fact(c, "busy");
    return resting + (100 - resting) * share + 0.5;
}

static int processes(const Card *card, const char *kind, unsigned *size, Process *out) {
    unsigned found = 0, room = *size, pid;
    u64 mib;
    FILE *file = open_file(kind, card->uuid);
    for (; file && fscanf(file, "%u %llu", &pid, &mib) == 2; found++)
        if (found < room) out[found] = (Process){pid, mib << 20};
    if (file) fclose(file);
    *size = found;
    return found > room ? TOO_SMALL : 0;
}

#define GIVE(statement) { int code = lost(); if (code) return code; statement; return 0; }
#define OF_CARD(statement) GIVE(if (is_slice(c)) return INVALID; statement)
#define IF_KNOWN(key, statement) OF_CARD(double value = fact(c, key); if (value < 0) return NOT_SUPPORTED; statement)
#define NUMBER(name, key, unit) int name(Card *c, unsigned *out) IF_KNOWN(key, *out = value * unit)
#define MEMORY(statement) GIVE(if (fact(c, "unprivileged") > 0) return NO_PERMISSION; \
    u64 total = (u64)c->mib << 20; u64 used = state(c, 0).mib << 20; \
    u64 reserved = (u64)fact(c, "reserved_mib") << 20; statement)

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = open_file("cards", "");
    for (count = whole = 0; file && count < MOST; count++) {
        Card *c = &cards[count];
        if (fscanf(file, "%63s %x %u %u %u %u %95[^\n]", c->uuid, &c->device, &c->major, &c->minor,
                   &c->mib, &c->counter, c->name) != 7) break;
        if (c->uuid[0] == 'G') whole++;
    }
    return file ? fclose(file) : 9;
}
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    FILE *file = open_file("driver", "");
    return fscanf(file, "%31s", text) == 1 ? fclose(file) : 999;
}
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *out) GIVE(*out = whole)
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **out) GIVE(*out = &cards[index])
int nvmlDeviceGetHandleByUUID(const char *uuid, Card **out) {
    for (unsigned i = 0; i < count; i++)
        if (!strcmp(cards[i].uuid, uuid)) GIVE(*out = &cards[i])
    return NOT_FOUND;
}
int nvmlDeviceGetUUID(Card *c, char *out, unsigned size) GIVE(strcpy(out, c->uuid))
int nvmlDeviceGetName(Card *c, char *out, unsigned size) GIVE(strcpy(out, c->name))
int nvmlDeviceGetVbiosVersion(Card *c, char *out, unsigned size) OF_CARD(strcpy(out, "00.00.00.00.01"))
/* nvmlPciInfo_t: 16 bytes of legacy id, then domain, bus, device and pciDeviceId. */
int nvmlDeviceGetPciInfo_v3(Card *c, unsigned *out) OF_CARD(out[5] = 1 + (c - cards); out[7] = c->device << 16 | 0x10de)
int nvmlDeviceGetCudaComputeCapability(Card *c, int *major, int *minor) OF_CARD(*major = c->major; *minor = c->minor)
int nvmlDeviceGetMemoryInfo(Card *c, u64 *out) MEMORY(out[0] = total; out[2] = used + reserved; out[1] = total - out[2])
int nvmlDeviceGetMemoryInfo_v2(Card *c, u64 *out)
    MEMORY(out[1] = total; out[2] = reserved; out[3] = total - used - reserved; out[4] = used)
NUMBER(nvmlDeviceGetEnforcedPowerLimit, "limit_w", 1000)
NUMBER(nvmlDeviceGetPowerManagementDefaultLimit, "limit_w", 1000)
NUMBER(nvmlDeviceGetMaxPcieLinkGeneration, "generation", 1)
NUMBER(nvmlDeviceGetGpuMaxPcieLinkGeneration, "card_generation", 1)
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, "width", 1)
NUMBER(nvmlDeviceGetMemoryBusWidth, "bus_bits", 1)
int nvmlDeviceGetMaxClockInfo(Card *c, int kind, unsigned *out) IF_KNOWN(kind == 2 ? "memory_mhz" : "sm_mhz", *out = value)
NUMBER(nvmlDeviceGetCurrPcieLinkGeneration, "present_generation", 1)
NUMBER(nvmlDeviceGetCurrPcieLinkWidth, "width", 1)
int nvmlDeviceGetEccMode(Card *c, unsigned *now, unsigned *pending) IF_KNOWN("ecc", *now = *pending = value)
/* nvmlBAR1Memory_t: total, free and used bytes. */
int nvmlDeviceGetBAR1MemoryInfo(Card *c, u64 *out) IF_KNOWN("bar_mib", out[0] = out[1] = (u64)value << 20; out[2] = 0)
int nvmlDeviceGetPowerUsage(Card *c, unsigned *out) OF_CARD(*out = power(c) * 1000 + 0.5)
int nvmlDeviceGetTotalEnergyConsumption(Card *c, u64 *out)
    OF_CARD(if (!c->counter) return NOT_SUPPORTED; *out = state(c, 0).joules * 1000)
int nvmlDeviceGetClockInfo(Card *c, int kind, unsigned *out) OF_CARD(*out = kind == 1 ? 1500 : 5000)
int nvmlDeviceGetTemperature(Card *c, int sensor, unsigned *out) OF_CARD(*out = 60)
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *c, u64 *out) OF_CARD(*out = state(c, 0).throttle)
int nvmlDeviceGetUtilizationRates(Card *c, unsigned *out) IF_KNOWN("busy", out[0] = out[1] = busy(c))
int nvmlDeviceGetEncoderUtilization(Card *c, unsigned *out, unsigned *period) IF_KNOWN("encoder", *out = value)
int nvmlDeviceGetComputeRunningProcesses_v3(Card *c, unsigned *size, Process *out) { return processes(c, "computing-", size, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(Card *c, unsigned *size, Process *out) { return processes(c, "drawing-", size, out); }

int nvmlDeviceGetMigMode(Card *c, unsigned *now, unsigned *pending) IF_KNOWN("mig", *now = *pending = value)
int nvmlDeviceGetMaxMigDeviceCount(Card *c, unsigned *out) OF_CARD(*out = fact(c, "mig") > 0 ? 7 : 0)
int nvmlDeviceIsMigDeviceHandle(Card *c, unsigned *out) GIVE(*out = is_slice(c))
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Card *c, Card **out)
    GIVE(if (!is_slice(c)) return INVALID; *out = &cards[(int)fact(c, "parent")])
int nvmlDeviceGetMigDeviceHandleByIndex(Card *c, unsigned index, Card **out) {
    for (unsigned i = whole; i < count; i++)
        if (fact(&cards[i], "parent") == c - cards && !index--) GIVE(*out = &cards[i])
    return NOT_FOUND;
}
/* nvmlDeviceAttributes_t: six counts of engines, then the two instances' slices. */
int nvmlDeviceGetAttributes_v2(Card *c, unsigned *out)
    GIVE(if (!is_slice(c)) return NOT_SUPPORTED; out[6] = out[7] = fact(c, "slices"))
