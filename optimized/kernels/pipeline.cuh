// What the warps of experts.cu share: the arguments, a tile's description, and the rings in shared memory.
#pragma once
#include "decoding.cuh"
#include "layer.cuh"
#include "plan.cuh"

constexpr int WARP = 32;
constexpr int GATHERERS = 64;  // threads that copy tokens
// ROOM is the bytes for a team in a step. It holds a strip's weights with their scales, or units of an adapter's B.
constexpr int UNITS = ROOM / UNIT_BYTES;
constexpr int GROUPS_A_TILE = 4 * TEAMS;  // a warp has one
constexpr int STEPS_A_TILE = 8;           // of hidden values to quantize
constexpr int QUANTIZED = 1 << 18;        // what such a tile adds to a block's progress. Any other adds 1

__device__ int tiles_for(int parts, int a_tile) { return (parts + a_tile - 1) / a_tile; }

struct Arguments : Layer {
  Plan plan;
};

enum Job { SHRINK, PROJECT, QUANTIZE };

struct Tile {
  int count;  // of pairs; 0 when no tile is left
  Job job;
  int matmul, expert, block;
  int first, parts;               // by the job: its groups of 16 ranks, its strips or its steps
  int units;                      // of the expand: 16 ranks of one slot each
  int input_needs, expand_needs;  // the block's progress at which its input, and what was shrunk, can be read
  int up_offset;                  // of up's ranks in a row of `shrunk`

  __device__ bool quantizes() const { return WEIGHTS == FP8 && job == QUANTIZE; }
  __device__ bool reads_codes() const { return WEIGHTS == FP8 && job == PROJECT; }
  __device__ int steps(const Matmul& m) const { return WEIGHTS == FP8 && job == SHRINK ? m.a_steps : m.steps; }
  __device__ int width() const { return tiles_for(count, WIDTH_STEP) * WIDTH_STEP; }
  // A shrink's steps are small, so a stage holds as many as fit. With one, too few bytes would be in flight.
  __device__ int steps_a_stage() const { return job == SHRINK ? min(WIDEST / width(), TEAMS * ROOM / GROUP_BYTES / parts) : 1; }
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
  float scales[STAGES][WEIGHTS == FP8 ? WIDEST : 2];  // of the tokens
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
