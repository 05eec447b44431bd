// The warps that feed the tensor cores. One takes tiles and streams their weights, which wait for nothing.
// Two gather tokens, and so wait for the tiles that make them. One tells other thread blocks what is finished.
#pragma once
#include "pipeline.cuh"

// Takes the next tile and writes it to `posting`. Tickets go to shrinks for gate and up, gate and up, shrinks for
// down, and down, in that order. A tile waits only for lower tickets, whose holders are running: no deadlock.
__device__ Tile take_tile(const Arguments& args, Posting& posting) {
  const int lane = threadIdx.x % WARP;
  u32 ticket = lane == 0 ? atomicAdd(&args.plan.totals->tickets, 1) : 0;
  const int blocks = args.plan.totals->blocks, segments = args.plan.totals->segments;
  const bool one_a = !GATED || (args.shared_a && *args.shared_a);
  ticket = __shfl_sync(~0u, ticket, 0);

  const int parts[4] = {args.rank_groups * (one_a ? 1 : 2), args.matmuls[0].strips, args.rank_groups,
                        args.matmuls[1].strips};
  Tile tile = {};
  const Run* found = nullptr;
  int shrinks_before = 0, others_before = 0;  // for each segment of the block, and for the block
#pragma unroll
  for (int phase = 0; phase < 4; ++phase) {
    const bool is_shrink = phase % 2 == 0;
    const int a_tile = is_shrink ? GROUPS_A_TILE : TEAMS, tiles = tiles_for(parts[phase], a_tile);
    const u32 all = tiles * (is_shrink ? segments : blocks);
    if (found) continue;
    if (ticket < all) {
      found = (is_shrink ? args.plan.segments : args.plan.blocks) + ticket / tiles;
      tile.matmul = phase / 2, tile.is_shrink = is_shrink, tile.first = ticket % tiles * a_tile;
      tile.parts = min(a_tile, parts[phase] - tile.first);
    } else {
      ticket -= all;
      (is_shrink ? shrinks_before : others_before) += tiles;
    }
  }
  if (found) {
    const Run run = *found;
    const int present = __popc(run.slots);
    tile.count = run.count, tile.expert = run.expert, tile.block = run.block;
    tile.units = tile.is_shrink ? 0 : present * args.rank_groups;
    tile.input_needs = tile.matmul * (present * tiles_for(parts[0], GROUPS_A_TILE) + others_before);
    tile.expand_needs = present * shrinks_before + others_before;
    tile.up_offset = one_a ? 0 : 16 * args.rank_groups;
    const u32 slots = tile.is_shrink ? 1u << run.slot : run.slots;
    if (slots >> lane & 1) posting.slots[__popc(slots & ((1u << lane) - 1))] = lane;
#pragma unroll
    for (int i = lane; i < tiles_for(WIDEST, WARP) * WARP; i += WARP)
      if (i < run.count) posting.pairs[i] = args.plan.sorted[run.first + i];
  }
  if (lane == 0) posting.tile = tile;
  __syncwarp();
  if (lane == 0) posting.posted.arrive();
  return tile;
}

// The `nth` unit of each step of a tile's expand: a group of 16 ranks of one of the slots present.
struct Unit {
  int nth, first = 0, slot = 0, group;

  __device__ Unit(int nth, const Tile& tile, const Arguments& args) : nth(nth), group(nth) {
    if (tile.units > 0) carry(args);
  }
  __device__ bool in_step(const Tile& tile) const { return first < tile.units; }
  __device__ bool exists(const Tile& tile) const { return nth < tile.units_a_step() && first + nth < tile.units; }
  __device__ void advance(const Tile& tile, const Arguments& args) {
    first += tile.units_a_step(), group += tile.units_a_step();
    carry(args);
  }
  __device__ void carry(const Arguments& args) {
#pragma unroll 1
    while (group >= args.rank_groups) group -= args.rank_groups, ++slot;
  }
};

__device__ void stream_weights(const Arguments& args, Shared& shared) {
  const int lane = threadIdx.x % WARP;
  const u64 policy = cache_policy(READ_ONCE);
  Stage stage;
  // One step, in which each of the `copies` lanes that is `active` brings `bytes`.
  auto step = [&](bool active, int copies, int offset, const char* from, int bytes) {
    shared.empty[stage.at].wait(stage.lap ^ 1);
    if (lane == 0) shared.full[stage.at].arrive_expecting(copies * bytes);
    if (active) copy_bulk(shared_address(shared.weights[stage.at]) + offset, from, bytes, shared.full[stage.at], policy);
    __syncwarp();
    stage.advance();
  };

  for (Cursor<2> turn;; turn.advance()) {
    Posting& posting = shared.postings[turn.at];
    posting.released.wait(turn.lap ^ 1);
    const Tile tile = take_tile(args, posting);
    if (tile.count == 0) return;
    const Matmul& m = args.matmuls[tile.matmul];
    auto adapter = [&](int nth) { return u64(posting.slots[nth]) * args.experts + tile.expert; };

    if (tile.is_shrink) {
      const char* from = m.lora_a + (adapter(0) * m.steps * m.a_groups + tile.first) * GROUP_BYTES;
      for (int i = 0; i < m.steps; ++i, from += m.a_groups * GROUP_BYTES)
        step(lane == 0, 1, 0, from, tile.parts * GROUP_BYTES);
      continue;
    }
    const char* from = m.weights + (u64(tile.expert) * m.strips + tile.first + lane) * m.steps * STRIP_BYTES;
    for (int i = 0; i < m.steps; ++i, from += STRIP_BYTES)
      step(lane < tile.parts, tile.parts, lane * ROOM, from, STRIP_BYTES);
    const int part = lane / 4;
    for (Unit unit(lane % 4, tile, args); unit.in_step(tile); unit.advance(tile, args)) {
      const bool active = part < tile.parts && unit.exists(tile);
      const u64 strip = adapter(active ? unit.slot : 0) * m.strips + tile.first + part;
      step(active, tile.parts * min(tile.units_a_step(), tile.units - unit.first), part * ROOM + unit.nth * UNIT_BYTES,
           m.lora_b + (strip * args.rank_groups + unit.group) * UNIT_BYTES, UNIT_BYTES);
    }
  }
}

// Eight threads copy a token's 128 bytes. Rows past the tile's count keep what they held: their sums are not stored.
__device__ void gather_tokens(const Arguments& args, Shared& shared, int thread) {
  constexpr int ROWS = WIDEST / 8;
  const int chunk = thread % 8, first_row = thread / 8;
  Stage stage;
  auto step = [&](auto copy) {
    shared.empty[stage.at].wait(stage.lap ^ 1);
    copy(shared_address(shared.tokens[stage.at]) + first_row * 128 + (chunk ^ first_row) * 16);
    shared.full[stage.at].arrive_after_copies();
    stage.advance();
  };

  for_each_tile(shared, &Posting::released, [&](const Tile& tile, Posting& posting, int) {
    const Matmul& m = args.matmuls[tile.matmul];
    const int own_rows = (tile.count - first_row + 7) / 8;
    u32 rows[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) rows[i] = u32(posting.pairs[first_row + 8 * i].x) / m.pairs_per_row;
    await_count(args.plan.progress + tile.block, tile.input_needs);
    const u32 row_bytes = 2 * m.inputs;
    for (int column = 8 * chunk; column < m.steps * DEPTH; column += DEPTH)
      step([&](u32 to) {
        const char* from = reinterpret_cast<const char*>(m.in + column);
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
          if (i < own_rows) copy_16(to + 1024 * i, from + u64(rows[i]) * row_bytes, column < m.inputs);
      });

    // The expand is a few more steps of the same sum. In a slot's steps, the other slots' tokens are zeros.
    if (tile.units == 0) return;
    u32 slots[(ROWS + 3) / 4] = {};  // a byte each
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      const int2 pair = posting.pairs[first_row + 8 * i];
      rows[i] = pair.x, slots[i / 4] |= (pair.y & 0xFF) << i % 4 * 8;
    }
    const int nth = tile.paired() ? chunk / 4 : chunk / 2;
    const Element* ranks = m.shrunk + (tile.paired() && chunk & 2 ? tile.up_offset : 0) + chunk % 2 * 8;
    const u32 shrunk_bytes = 32 * m.a_groups;
    await_count(args.plan.progress + tile.block, tile.expand_needs);
    for (Unit unit(nth, tile, args); unit.in_step(tile); unit.advance(tile, args)) {
      const bool active = unit.exists(tile);
      const u32 slot = posting.slots[active ? unit.slot : 0];
      const char* from = reinterpret_cast<const char*>(ranks + 16 * unit.group);
      step([&](u32 to) {
        if (!active) return;
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
          if (i < own_rows) copy_16(to + 1024 * i, from + u64(rows[i]) * shrunk_bytes, (slots[i / 4] >> i % 4 * 8 & 0xFF) == slot);
      });
    }
  });
  await_copies();
}

// The release waits for the stores to land, so it has a warp of its own and the tensor cores go on.
__device__ void announce_progress(const Arguments& args, Shared& shared) {
  for_each_tile(shared, &Posting::released, [&](const Tile& tile, Posting& posting, int lap) {
    posting.computed.wait(lap);
    if (threadIdx.x % WARP == 0 && (tile.is_shrink || tile.matmul == 0)) count_up(args.plan.progress + tile.block);
  });
}
