#include "encoders/encode.h"

#include "runtime/dispatch.h"

namespace pintpot {

std::span<const Encoder> encoders_for(std::string_view instruction_set) {
  const EncoderTable& table = *find_kernels(instruction_set).encoders;
  return {table.entries, table.count};
}

}  // namespace pintpot
