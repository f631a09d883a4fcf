#include "avx512.h"

#include "loops.h"
#include "packed_loops.h"

namespace offload {

Kernels avx512_kernels() { return with_quant_types<Avx512>(make_kernels<Avx512>("avx512")); }

} // namespace offload
