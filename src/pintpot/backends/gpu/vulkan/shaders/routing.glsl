// Chooses a token's experts. Even with NaNs among the logits, they all differ.

CONSTANT(25) uint EXPERTS = 1;
CONSTANT(26) uint USED = 1;
CONSTANT(27) bool SCALED = false;  // each expert has a factor for its share

shared int lane_maxima[32], floor_key;
shared uint listed;
shared ivec2 shortlist[EXPERTS];  // key, expert
shared uint best_experts[USED];
shared float best_logits[USED];

bool beats(ivec2 a, ivec2 b) { return a.x > b.x || (a.x == b.x && a.y < b.y); }

// The USED best of 32 lanes' maxima set a floor, which few more than USED experts reach.
void choose_experts(uint logits) {
  if (THREAD < 32) {
    int most = -0x7FFFFFFF - 1;
    for (uint expert = THREAD; expert < EXPERTS; expert += 32)
      most = max(most, ordered(INT(logits + expert)));
    lane_maxima[THREAD] = most;
    if (THREAD == 0) listed = 0;
  }
  barrier();
  if (THREAD < 32) {
    uint rank = 0;
    for (uint lane = 0; lane < 32; ++lane) {
      rank += uint(beats(ivec2(lane_maxima[lane], lane), ivec2(lane_maxima[THREAD], THREAD)));
    }
    if (rank == USED - 1) floor_key = lane_maxima[THREAD];
  }
  barrier();
  for (uint expert = THREAD; expert < EXPERTS; expert += THREADS) {
    int key = ordered(INT(logits + expert));
    if (key >= floor_key) shortlist[atomicAdd(listed, 1)] = ivec2(key, expert);
  }
  barrier();
  for (uint own = THREAD; own < listed; own += THREADS) {
    uint rank = 0;
    for (uint i = 0; i < listed; ++i) rank += uint(beats(shortlist[i], shortlist[own]));
    if (rank < USED) {
      best_experts[rank] = shortlist[own].y;
      best_logits[rank] = intBitsToFloat(ordered(shortlist[own].x));
    }
  }
  barrier();
}

float share_of(uint rank) {
  float total = 0;
  for (uint i = 0; i < USED; ++i) total += exp(best_logits[i] - best_logits[0]);
  float factor = SCALED ? Floats(expert_scales).at[best_experts[rank]] : 1;
  return factor * exp(best_logits[rank] - best_logits[0]) / total;
}
