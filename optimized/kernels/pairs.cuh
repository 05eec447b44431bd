// The routing of a batch, by (token, choice) pairs. ID, SLOT and MAP are the index types.
#pragma once

constexpr int WARP = 32;

// An index outside its table means "none", which these functions give as -1.
struct Pairs {
  const ID* topk_ids;        // [T, k]
  const SLOT* token_slot;    // [T], or null
  const bool* slot_enabled;  // [L]
  const MAP* expert_map;     // [E], or null
  int count, top_k, experts, slots;

  __device__ int to_local(long long expert) const {
    if (expert_map && expert >= 0 && expert < experts) expert = __ldg(expert_map + expert);
    return expert >= 0 && expert < experts ? expert : -1;
  }
  __device__ int if_enabled(long long slot) const {
    return slot >= 0 && slot < slots && __ldg((const char*)slot_enabled + slot) ? slot : -1;
  }
  __device__ int expert_of(int pair) const { return to_local(__ldg(topk_ids + pair)); }
  __device__ int slot_of(int pair) const { return slots > 0 ? if_enabled(__ldg(token_slot + pair / top_k)) : -1; }
};
