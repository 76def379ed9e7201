// One instruction set's attention kernels. List a new KV codec here.
#include PINTPOT_SIMD_HEADER

#include "kernels/attention/floats.h"
#include "kernels/attention/integers.h"
#include "kernels/kv_codecs/hadamard.h"

namespace pintpot::ISA {

template <class Codec>
constexpr CodecKernels float_codec(const char* name) {
  return {.name = name,
          .head_multiple = kGroup,
          .bytes_per_64 = 64 * sizeof(typename Codec::Element),
          .rotated = false,
          .store_key = store_floats<Codec, kKeys>,
          .store_value = store_floats<Codec, kValues>,
          .pack_query = pack_query_for_floats<Codec>,
          .score = score_float_keys<Codec>,
          .sum_values = sum_float_values<Codec>};
}

template <class Codec>
constexpr CodecKernels integer_codec(const char* name, bool rotated) {
  return {.name = name,
          .head_multiple = Codec::kHeadMultiple,
          .bytes_per_64 = 8 * Codec::kBits + Codec::kScaleBytesPer64,
          .rotated = rotated,
          .store_key = IntegerBlock<Codec>::template write<kKeys>,
          .store_value = IntegerBlock<Codec>::template write<kValues>,
          .pack_query = pack_query_for_integers,
          .score = score_integer_keys<Codec>,
          .sum_values = sum_integer_values<Codec>};
}

constexpr CodecKernels kCodecs[] = {
    float_codec<HalfCodec>("f16"),
    float_codec<BfloatCodec>("bf16"),
    float_codec<Fp8Codec>("fp8"),
    integer_codec<BlockCodec<8, true>>("q8_0", false),
    integer_codec<BlockCodec<5>>("q5_0", false),
    integer_codec<BlockCodec<4>>("q4_0", false),
    integer_codec<BlockCodec<8>>("had_q8_0", true),
    integer_codec<BlockCodec<5>>("had_q5_0", true),
    integer_codec<BlockCodec<4>>("had_q4_0", true),
    integer_codec<TurboCodec<8>>("turbo8", true),
    integer_codec<TurboCodec<4>>("turbo4", true),
    integer_codec<TurboCodec<3>>("turbo3", true),
    integer_codec<TurboCodec<2>>("turbo2", true),
};

extern constinit const AttentionKernels kAttention = {
    .codecs = kCodecs,
    .codec_count = sizeof kCodecs / sizeof *kCodecs,
    .online_softmax = online_softmax,
    .rotate = rotate_head,
    .unrotate = unrotate_head,
};

}  // namespace pintpot::ISA
