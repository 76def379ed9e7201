// What comes before a shader's arguments.
//
// An argument that is a `uint` and names memory is an index of words in the scratch space. An
// Address points anywhere. A Virtual address is in an arena that spans several allocations.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_KHR_shader_subgroup_shuffle : require

#define Address uvec2
#define Virtual ivec2
#define COMMON_ARGUMENTS   \
  Address scratch, blocks; \
  uint first_workgroup;
#define CONSTANT(id) layout(constant_id = id) const
#define UNROLLED(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

CONSTANT(9) uint HEAD_SIZE = 32;

// The device sets these.
CONSTANT(0) uint SUBGROUP = 1;  // lanes that can shuffle; at 1, everything goes by shared memory
CONSTANT(1) uint BLOCK_BITS = 30;
CONSTANT(2) bool MATVEC_CODES = false;  // whether quantised weights meet int8 activations
CONSTANT(3) bool GEMM_CODES = false;

#ifdef DOT
#extension GL_EXT_spirv_intrinsics : require
#endif

#ifdef MATRICES
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
CONSTANT(4) uint M = 16;
CONSTANT(5) uint N = 16;
CONSTANT(6) uint K = 16;
#define Left coopmat<float16_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>
#define BY_ROWS gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMNS gl_CooperativeMatrixLayoutColumnMajor
#endif

const uint THREADS = 256;
layout(local_size_x = 256) in;

#define POINTER(Name, type, bytes) \
  layout(buffer_reference, std430, buffer_reference_align = bytes) buffer Name { type at[]; }
POINTER(Words, uint, 4);
POINTER(Ints, int, 4);
POINTER(Floats, float, 4);
POINTER(Words2, uvec2, 8);
POINTER(Words4, uvec4, 16);
POINTER(Floats4, vec4, 16);
