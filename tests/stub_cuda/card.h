// The card that the stub stands for. Each setting is read when it is asked for, so a test can change it as it goes.
#pragma once
#include <cstdlib>

namespace card {

inline long number(const char* variable, long otherwise) {
    const char* text = std::getenv(variable);
    return text ? std::atol(text) : otherwise;
}

inline const char* name() {
    const char* text = std::getenv("STUB_NAME");
    return text ? text : "Stub GPU";
}

inline int count() { return number("STUB_GPUS", 1); }
inline int capability() { return number("STUB_CAPABILITY", 90); }
inline size_t memory_bytes() { return number("STUB_GB", 80) << 30; }
inline int driver_version() { return number("STUB_DRIVER", 13000); }
inline bool is_integrated() { return number("STUB_INTEGRATED", 0); }
inline bool is_mig() { return number("STUB_MIG", 0); }  // then all GPUs are slices of one card
inline bool is_throttled() { return number("STUB_THROTTLED", 0); }
inline int busy_percent() { return number("STUB_BUSY", 0); }
inline bool lacks_cublaslt() { return number("STUB_NO_CUBLASLT", 0); }

}  // namespace card
