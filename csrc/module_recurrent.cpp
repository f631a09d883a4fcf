// The bindings of the recurrent layers' kernels.
#include "module.h"

namespace offload {

void bind_recurrent(nb::module_&) {}

} // namespace offload
