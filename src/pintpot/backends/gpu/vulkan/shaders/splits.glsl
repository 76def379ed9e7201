// The depth is split among workgroups. What is still too long for one dispatch takes more passes.
// Each split has a result in `partials`, [row][split][head], and log2 of its weight in `weights`.

CONSTANT(28) uint WINDOW = 0;

// The start of the first page that the query at `index` sees.
uint first_seen(uint index) {
  return WINDOW == 0 ? 0 : (max(index + 1, WINDOW) - WINDOW) / PAGE_TOKENS * PAGE_TOKENS;
}

uint depth_of(Span span) { return span.start + span.count - first_seen(span.start); }

uint split_length(Span span) {
  return clamp(cdiv(depth_of(span), splits * PAGE_TOKENS) * PAGE_TOKENS, shortest, longest);
}
