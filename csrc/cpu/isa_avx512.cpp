#include "prelude.h"

#ifdef CAMELS_X86
#define CAMELS_ISA avx512
#define CAMELS_VECTOR_BYTES 64
CAMELS_BEGIN_TARGET("avx512f,avx512vl,avx512bw,avx2,fma")
#include "impl/operators.h"
CAMELS_END_TARGET
#endif
