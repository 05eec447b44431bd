"""The experts in CUDA C++, for Hopper's tensor cores."""
