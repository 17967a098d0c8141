// Follows graphs where torch hands them to CUDA. torch.cuda.graph, make_graphed_callables and the compiler's
// "reduce-overhead" mode all come through here.
#pragma once

#include "device/imports.h"

namespace commtrace {

void hookGraphs(const Imports& torchCuda);

}  // namespace commtrace
