"""Reports of runs, made from their records alone. docs/reports.md is the manual."""
