// What plan.cu leaves for experts.cu.
#pragma once

// A run of sorted pairs. A block has one expert and fits one tile; a segment is the part of a block with one slot.
struct alignas(16) Run {
  int first, count, expert;
  int block;       // its own index, or that of the block that it is part of
  unsigned slots;  // a bit for each slot in that block
  int slot;        // of a segment
};

struct alignas(16) Totals {
  int blocks, segments;
  unsigned tickets;  // how many tiles have been handed out
};

struct Plan {
  Totals* totals;
  Run* blocks;
  Run* segments;
  int2* sorted;   // [T·k] each pair and its slot, by expert and then by slot
  int* progress;  // [blocks] how many of a block's tiles are finished
};
