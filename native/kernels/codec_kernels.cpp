// One instruction set's KV codecs. Compiled once for each header in simd/.
#include PINTPOT_SIMD_HEADER

#include "kernels/attention.h"
#include "kernels/codec_table.h"

namespace pintpot::ISA {

template <class Codec>
constexpr CodecKernels codec(const char* name) {
  return {name,
          Codec::kGroupBytes,
          Codec::template write<kKeys>,
          Codec::template write<kValues>,
          score<Codec>,
          mix<Codec>};
}

constexpr CodecKernels kCodecs[] = {codec<HalfCodec>("f16"), codec<ByteCodec>("q8_0")};

extern constinit const AttentionKernels kAttention = {kCodecs, sizeof kCodecs / sizeof *kCodecs,
                                                      fold_scores};

}  // namespace pintpot::ISA
