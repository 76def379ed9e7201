#version 460
// Lists each expert's choices, after their count. Their order changes no result. Grid: experts.
#include "prelude.glsl"

layout(push_constant) uniform Arguments {
  COMMON_ARGUMENTS
  uint count, used, list_length;
  Address choices, lists;
};

#include "common.glsl"

shared uint listed;

void main() {
  uint list = WORKGROUP * list_length, all = WORD(count) * used;
  if (THREAD == 0) listed = 0;
  barrier();
  for (uint i = THREAD; i < all; i += THREADS) {
    uvec4 choice = Words4(choices).at[i];
    if (choice.x == WORKGROUP && int(choice.y) >= 0)
      Words(lists).at[list + 1 + atomicAdd(listed, 1)] = i;
  }
  barrier();
  if (THREAD == 0) Words(lists).at[list] = listed;
}
