/* A stand-in for the driver's libcuda. cuInit returns $STANDIN_CUINIT. The codes are cuda.h's. */
#include <stdlib.h>

int cuInit(unsigned flags) {
    const char *code = getenv("STANDIN_CUINIT");
    return flags ? 1 : code ? atoi(code) : 0;
}

int cuGetErrorName(int code, const char **name) {
    *name = code == 0     ? "CUDA_SUCCESS"
            : code == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
            : code == 999 ? "CUDA_ERROR_UNKNOWN"
                          : NULL;
    return *name ? 0 : 1;
}
