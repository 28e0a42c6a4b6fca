// As much of libcuda and of NVML as lists the cards and says how they are doing.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstring>

#include "card.h"

namespace {

constexpr int UUID_BYTES = 16;

struct Violation {
    unsigned long long reference_us;
    unsigned long long throttled_ns;
};

struct Utilisation {
    unsigned gpu;
    unsigned memory;
};

template <typename T, typename V>
int give(T* result, V value) {
    *result = value;
    return 0;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, card::driver_version()); }
int cuDeviceGetCount(int* count) { return give(count, card::count()); }
int cuDeviceGet(int* device, int index) { return give(device, index); }
int cuCtxGetCurrent(void** context) { return give(context, context); }

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
    *flags = 0;
    return give(active, 1);
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
    switch (attribute) {
        case cudaDevAttrMultiProcessorCount: return give(value, 128);
        case cudaDevAttrL2CacheSize: return give(value, 32 << 20);
        case cudaDevAttrIntegrated: return give(value, card::is_integrated());
        case cudaDevAttrComputeCapabilityMajor: return give(value, card::capability() / 10);
        case cudaDevAttrComputeCapabilityMinor: return give(value, card::capability() % 10);
        default: return cudaErrorInvalidValue;
    }
}

int cuDeviceGetName(char* name, int room, int) {
    std::snprintf(name, room, "%s", card::name());
    return 0;
}

// Of the whole card.
int cuDeviceGetUuid(char* uuid, int device) {
    std::memset(uuid, card::is_mig() ? 0xcc : 0x11 * (device + 1), UUID_BYTES);
    return 0;
}

// Of the MIG slice, if it is one.
int cuDeviceGetUuid_v2(char* uuid, int device) {
    std::memset(uuid, 0x11 * (device + 1), UUID_BYTES);
    return 0;
}

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return give(count, card::count()); }
int nvmlDeviceGetHandleByUUID(const char*, void** device) { return give(device, device); }

int nvmlDeviceGetUtilizationRates(void*, Utilisation* rates) {
    return give(rates, Utilisation{static_cast<unsigned>(card::busy_percent()), 0});
}

int nvmlDeviceGetViolationStatus(void*, int policy, Violation* status) {
    constexpr int POWER = 0;
    static unsigned long long throttled_ns = 0;
    if (card::is_throttled()) throttled_ns += 1000;
    return give(status, Violation{0, policy == POWER ? throttled_ns : 0});
}
}
