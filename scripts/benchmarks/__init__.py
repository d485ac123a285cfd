"""Each module is a section of docs/benchmarks.md: `measure(sheet)` once a repeat, then `judge`."""
