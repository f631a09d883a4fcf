#include "avx512.h"

#include "loops.h"

namespace offload {

Kernels avx512_kernels() { return make_kernels<Avx512>("avx512"); }

} // namespace offload
