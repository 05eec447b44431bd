"""The machine: devices, memory, clocks, CUDA graphs and processes."""
