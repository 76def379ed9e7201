// Which kernels this CPU can run.
#pragma once

#include <string_view>
#include <vector>

#include "kernels/attention/table.h"

namespace pintpot {

// Best first. The portable set is always last.
std::vector<const Kernels*> usable_kernels();

const Kernels& find_kernels(std::string_view instruction_set);
const WeightKernels& find_weight_type(const Kernels& kernels, std::string_view name);
const CodecKernels& find_codec(const Kernels& kernels, std::string_view name);

}  // namespace pintpot
