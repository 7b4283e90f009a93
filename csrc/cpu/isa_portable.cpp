// 128-bit vectors: SSE2 on x86-64, NEON on Arm.
#include "prelude.h"

#define CAMELS_ISA portable
#define CAMELS_VECTOR_BYTES 16
#include "impl/operators.h"
