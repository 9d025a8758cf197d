/* A stand-in for libnvidia-ml.so.1, driven by the files in $STANDIN_GPU:
 *   cards      a line a card: UUID PCI_DEVICE MAJOR MINOR MEMORY_MIB HAS_ENERGY_COUNTER NAME
 *   driver     its version
 *   curve-UUID a line a change: MONOTONIC_SECONDS WATTS USED_MIB THROTTLE_MASK
 *   program    PID MIB of a process that computes on every card
 *   lost       if it exists, every query fails with the error code that it holds
 * The functions that are not here are missing, as in an older driver. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct { char uuid[64], name[96]; unsigned device, major, minor, mib, counter; } Card;
typedef struct { double watts, joules; unsigned long long mib, throttle; } State;
enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7 };
static Card cards[8];
static unsigned count;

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

static State state(const Card *card) {
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    State now = {20, 0, 100, 1}, next;
    double since = 0, at;
    FILE *file = open_file("curve-", card->uuid);
    while (file && fscanf(file, "%lf %lf %llu %llu", &at, &next.watts, &next.mib, &next.throttle) == 4) {
        next.joules = now.joules + now.watts * (at - since);
        now = next, since = at;
    }
    if (file) fclose(file);
    now.joules += now.watts * (clock.tv_sec + clock.tv_nsec / 1e9 - since);
    return now;
}

#define GIVE(statement) { int code = lost(); if (code) return code; statement; return 0; }

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = open_file("cards", "");
    for (count = 0; file && count < 8; count++) {
        Card *c = &cards[count];
        if (fscanf(file, "%63s %x %u %u %u %u %95[^\n]", c->uuid, &c->device, &c->major, &c->minor,
                   &c->mib, &c->counter, c->name) != 7) break;
    }
    return file ? fclose(file) : 9;
}
int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    FILE *file = open_file("driver", "");
    return fscanf(file, "%31s", text) == 1 ? fclose(file) : 999;
}
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *out) GIVE(*out = count)
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card **out) GIVE(*out = &cards[index])
int nvmlDeviceGetHandleByUUID(const char *uuid, Card **out) {
    for (unsigned i = 0; i < count; i++)
        if (!strcmp(cards[i].uuid, uuid)) GIVE(*out = &cards[i])
    return NOT_FOUND;
}
int nvmlDeviceGetUUID(Card *c, char *out, unsigned size) GIVE(strcpy(out, c->uuid))
int nvmlDeviceGetName(Card *c, char *out, unsigned size) GIVE(strcpy(out, c->name))
int nvmlDeviceGetVbiosVersion(Card *c, char *out, unsigned size) GIVE(strcpy(out, "00.00.00.00.01"))
/* nvmlPciInfo_t: 16 bytes of legacy id, then domain, bus, device and pciDeviceId. */
int nvmlDeviceGetPciInfo_v3(Card *c, unsigned *out) GIVE(out[7] = c->device << 16 | 0x10de)
int nvmlDeviceGetCudaComputeCapability(Card *c, int *major, int *minor) GIVE(*major = c->major; *minor = c->minor)
int nvmlDeviceGetMemoryInfo(Card *c, unsigned long long *out)
    GIVE(out[0] = (unsigned long long)c->mib << 20; out[2] = state(c).mib << 20; out[1] = out[0] - out[2])
int nvmlDeviceGetEnforcedPowerLimit(Card *c, unsigned *out) GIVE(*out = 300000)
int nvmlDeviceGetMaxPcieLinkGeneration(Card *c, unsigned *out) GIVE(*out = 3)
int nvmlDeviceGetCurrPcieLinkWidth(Card *c, unsigned *out) GIVE(*out = 8)
int nvmlDeviceGetPowerUsage(Card *c, unsigned *out) GIVE(*out = state(c).watts * 1000)
int nvmlDeviceGetTotalEnergyConsumption(Card *c, unsigned long long *out)
    GIVE(if (!c->counter) return NOT_SUPPORTED; *out = state(c).joules * 1000)
int nvmlDeviceGetClockInfo(Card *c, int kind, unsigned *out) GIVE(*out = kind == 1 ? 1500 : 5000)
int nvmlDeviceGetTemperature(Card *c, int sensor, unsigned *out) GIVE(*out = 60)
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *c, unsigned long long *out) GIVE(*out = state(c).throttle)
int nvmlDeviceGetUtilizationRates(Card *c, unsigned *out) GIVE(out[0] = out[1] = 50)
int nvmlDeviceGetComputeRunningProcesses_v3(Card *c, unsigned *size, unsigned long long *out) {
    unsigned long long pid, mib;
    FILE *file = open_file("program", "");
    int found = file && fscanf(file, "%llu %llu", &pid, &mib) == 2, room = *size;
    if (file) fclose(file);
    *size = found;
    if (found && !room) return TOO_SMALL;
    if (found) out[0] = pid, out[1] = mib << 20;
    return 0;
}
