#include "prelude.h"

#ifdef CAMELS_X86
#define CAMELS_ISA avx2
#define CAMELS_VECTOR_BYTES 32
CAMELS_BEGIN_TARGET("avx2,fma")
#include "impl/operators.h"
CAMELS_END_TARGET
#endif
