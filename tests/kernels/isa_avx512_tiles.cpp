// The AVX-512 build's vector width and tiles in baseline instructions, so that its indexing is
// checked on any processor.
#include "cpu/prelude.h"

#define CAMELS_ISA avx512_tiles
#define CAMELS_VECTOR_BYTES 64
#include "cpu/impl/operators.h"
