// What the warps of experts.cu share: the arguments, a tile's description, and the rings in shared memory.
#pragma once
#include "plan.cuh"
#include "ptx.cuh"

using Element = unsigned short;  // bfloat16, or float16 if FLOAT16

constexpr int WARP = 32;
constexpr int TEAM = 128;           // a warpgroup. Each of the TEAMS that multiply has a strip of 128 rows of weights
constexpr int GATHERERS = 64;       // threads that copy tokens
constexpr int DEPTH = 64;           // inputs a step: one swizzled row of 128 bytes for each token
constexpr int UNIT_BYTES = 4096;    // a strip by 16 inputs, in 16 bits
constexpr int GROUP_BYTES = 2048;   // 16 ranks of A by one step
// Of an adapter's B in a step: as many as cover the STRIP_BYTES of a strip's weights, with their scales.
constexpr int UNITS = (STRIP_BYTES + UNIT_BYTES - 1) / UNIT_BYTES;
constexpr int ROOM = UNITS * UNIT_BYTES;  // for a team, in a step
constexpr int GROUPS_A_TILE = 4 * TEAMS;  // a warp has one

__device__ int tiles_for(int parts, int a_tile) { return (parts + a_tile - 1) / a_tile; }

// Gate and up together, or down. The layouts are in hopper/fragments.py.
struct Matmul {
  const char* weights;
  const float4* affine;  // each row's scale and bias, or null
  const char *lora_a, *lora_b;
  const Element* in;  // [T·k / pairs_per_row, inputs]
  Element* shrunk;    // [T·k, 16 · a_groups]
  Element* out;       // [T·k, outputs]
  int inputs, outputs, pairs_per_row, steps, strips, a_groups;
};

struct Arguments {
  Matmul matmuls[2];
  Plan plan;
  const float* input_weights;  // [T·k] routing weights that scale the input, or null
  const bool* shared_a;        // whether up's A equals gate's, so that one shrink serves both
  int experts, rank_groups;
  float alpha, limit;
};

struct Tile {
  int count;  // of pairs; 0 when no tile is left
  int matmul, is_shrink, expert, block;
  int first, parts;                  // its strips, or for a shrink its groups of 16 ranks
  int units;                         // of the expand: 16 ranks of one slot each
  int input_needs, expand_needs;     // the block's progress at which its input, and what was shrunk, can be read
  int up_offset;                     // of up's ranks in a row of `shrunk`

  // Whether a strip is 64 rows of gate and the same 64 of up, each with its own shrunk input.
  __device__ bool paired() const { return GATED && matmul == 0; }
  __device__ int units_a_step() const { return min(UNITS, paired() ? 2 : 4); }
};

struct Posting {
  Tile tile;
  int slots[WARP];     // those present, in order
  int2 pairs[WIDEST];  // each pair and its slot
  Barrier posted, computed, released;
};

struct Shared {
  char tokens[STAGES][WIDEST * 128];  // first, since the swizzle needs them at multiples of 1,024
  char weights[STAGES][TEAMS * ROOM];
  Barrier full[STAGES], empty[STAGES];
  Posting postings[2];
};

// A place in a ring of SIZE, and the parity of the lap.
template <int SIZE>
struct Cursor {
  int at = 0, lap = 0;
  __device__ void advance() {
    if (++at == SIZE) at = 0, lap ^= 1;
  }
};
using Stage = Cursor<STAGES>;

// Calls `work(tile, posting)` for each tile that this thread block takes, and then tells the barrier `finished`.
template <class Work>
__device__ __forceinline__ void for_each_tile(Shared& shared, Barrier Posting::* finished, Work work) {
  for (Cursor<2> turn;; turn.advance()) {
    Posting& posting = shared.postings[turn.at];
    posting.posted.wait(turn.lap);
    const Tile tile = posting.tile;
    if (tile.count == 0) return;
    work(tile, posting, turn.lap);
    __syncwarp();
    if (threadIdx.x % WARP == 0) (posting.*finished).arrive();
  }
}
