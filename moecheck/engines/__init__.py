"""Judging the MoE calls of a running model against its checkpoint and adapter files."""
