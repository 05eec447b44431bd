"""One case against one target: guarded memory, further calls, parallel splits and worker processes."""
