// The warps that feed the tensor cores. One takes tiles and streams their weights, which wait for nothing.
// Two gather tokens, and so wait for the tiles that make them. One tells other thread blocks what is finished.
#pragma once
#include "pipeline.cuh"

// Which of `runs` a ticket is for, and which of its `tiles`. A band of BAND runs takes each tile in turn, so that
// blocks of one expert read the same weights at the same time, and all but one find them in L2.
__device__ int2 place_of(u32 ticket, u32 runs, u32 tiles) {
  const u32 first = ticket / (BAND * tiles) * BAND, inside = ticket - first * tiles;
  const u32 height = BAND == 1 ? 1 : min(BAND, runs - first);
  return {int(first + inside % height), int(inside / height)};
}

// Takes the next tile and writes it to `posting`. Tickets go to the phases below in their order. A tile waits only for
// lower tickets, whose holders are running: no deadlock.
__device__ Tile take_tile(const Arguments& args, Posting& posting) {
  const int lane = threadIdx.x % WARP;
  u32 ticket = lane == 0 ? atomicAdd(&args.plan.totals->tickets, 1) : 0;
  const int blocks = args.plan.totals->blocks, segments = args.plan.totals->segments;
  const bool one_a = args.has_one_a();
  ticket = __shfl_sync(~0u, ticket, 0);

  const struct {
    Job job;
    int matmul, parts, a_tile;
  } phases[] = {{SHRINK, 0, args.rank_groups * (one_a ? 1 : 2), GROUPS_A_TILE},
                {PROJECT, 0, args.matmuls[0].strips, TEAMS},
                {QUANTIZE, 1, WEIGHTS == FP8 ? args.matmuls[1].steps : 0, STEPS_A_TILE},
                {SHRINK, 1, args.rank_groups, GROUPS_A_TILE},
                {PROJECT, 1, args.matmuls[1].strips, TEAMS}};
  Tile tile = {};
  const Run* found = nullptr;
  int before[3] = {};  // tiles of each job in earlier phases: for each segment of the block, or for the block
#pragma unroll
  for (const auto& phase : phases) {
    const int runs = phase.job == SHRINK ? segments : blocks, tiles = tiles_for(phase.parts, phase.a_tile);
    if (found) continue;
    if (ticket < u32(runs) * tiles) {
      const int2 place = place_of(ticket, runs, tiles);
      found = (phase.job == SHRINK ? args.plan.segments : args.plan.blocks) + place.x;
      tile.job = phase.job, tile.matmul = phase.matmul, tile.first = place.y * phase.a_tile;
      tile.parts = min(phase.a_tile, phase.parts - tile.first);
    } else {
      ticket -= u32(runs) * tiles;
      before[phase.job] += tiles;
    }
  }
  if (found) {
    const Run run = *found;
    const int present = __popc(run.slots);
    tile.count = run.count, tile.expert = run.expert, tile.block = run.block;
    tile.units = tile.job == PROJECT ? present * args.rank_groups : 0;
    tile.input_needs = tile.matmul * (present * tiles_for(phases[0].parts, GROUPS_A_TILE) + before[PROJECT]);
    if (tile.reads_codes()) tile.input_needs = before[QUANTIZE] * QUANTIZED;
    tile.expand_needs = present * before[SHRINK] + before[PROJECT] + before[QUANTIZE] * QUANTIZED;
    tile.up_offset = one_a ? 0 : 16 * args.rank_groups;
    const u32 slots = tile.job == SHRINK ? 1u << run.slot : run.slots;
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
    if (tile.quantizes()) continue;
    const Matmul& m = args.matmuls[tile.matmul];
    auto adapter = [&](int nth) { return u64(posting.slots[nth]) * args.experts + tile.expert; };

    if (tile.job == SHRINK) {
      const char* from = m.lora_a + ((adapter(0) * m.a_steps + lane) * m.a_groups + tile.first) * GROUP_BYTES;
      const int bytes = tile.parts * GROUP_BYTES, a_stage = tile.steps_a_stage();
      for (int left = m.a_steps; left > 0; left -= a_stage, from += a_stage * m.a_groups * GROUP_BYTES)
        step(lane < min(left, a_stage), min(left, a_stage), lane * bytes, from, bytes);
      continue;
    }
    const char* from = m.strip(tile.expert, tile.first + lane);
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
  constexpr int ROWS = WIDEST / 8, SCALES = (WIDEST + GATHERERS - 1) / GATHERERS;
  const int chunk = thread % 8, first_row = thread / 8;
  Stage stage;
  auto step = [&](auto copy) {
    shared.empty[stage.at].wait(stage.lap ^ 1);
    copy(shared_address(shared.tokens[stage.at]) + first_row * 128 + (chunk ^ first_row) * 16);
    shared.full[stage.at].arrive_after_copies();
    stage.advance();
  };

  for_each_tile(shared, &Posting::released, [&](const Tile& tile, Posting& posting, int) {
    if (tile.quantizes()) return;
    const Matmul& m = args.matmuls[tile.matmul];
    const int own_rows = (tile.count - first_row + 7) / 8;
    u32 rows[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) rows[i] = u32(posting.pairs[first_row + 8 * i].x) / m.pairs_per_row;
    u32 scaled_rows[SCALES];
#pragma unroll
    for (int i = 0; i < SCALES; ++i)
      scaled_rows[i] = u32(posting.pairs[min(thread + GATHERERS * i, WIDEST - 1)].x) / m.pairs_per_row;
    await_count(args.plan.progress + tile.block, tile.input_needs);
    const char* in = tile.reads_codes() ? m.codes : reinterpret_cast<const char*>(m.in);
    const u32 row_bytes = (tile.reads_codes() ? 1 : 2) * m.inputs;
    const u32 end = 128 * tile.steps(m);
    if (const int a_stage = tile.steps_a_stage(); a_stage > 1) {
      for (u32 offset = 16 * chunk; offset < end;)
        step([&](u32 to) {
#pragma unroll 1
          for (const u32 last = min(end, offset + 128 * a_stage); offset < last; offset += 128, to += 128 * tile.width())
#pragma unroll
            for (int i = 0; i < ROWS / 2; ++i)
              if (i < own_rows) copy_16(to + 1024 * i, in + offset + u64(rows[i]) * row_bytes, offset < row_bytes);
        });
      return;
    }
    for (u32 offset = 16 * chunk; offset < end; offset += 128)
      step([&](u32 to) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
          if (i < own_rows) copy_16(to + 1024 * i, in + offset + u64(rows[i]) * row_bytes, offset < row_bytes);
#pragma unroll
        for (int i = 0; i < SCALES; ++i)
          if (const int row = thread + GATHERERS * i; tile.reads_codes() && row < tile.count)
            copy_4(shared_address(&shared.scales[stage.at][row]), m.scales + u64(scaled_rows[i]) * m.steps + offset / 128);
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
    const bool is_awaited = tile.job != PROJECT || tile.matmul == 0;
    if (threadIdx.x % WARP == 0 && is_awaited) count_up(args.plan.progress + tile.block, tile.quantizes() ? QUANTIZED : 1);
  });
}
