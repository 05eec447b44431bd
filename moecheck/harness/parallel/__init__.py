"""Cases with a split: running every rank, in turn or as processes, and judging each part and the sum."""
