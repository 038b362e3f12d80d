"""Timings beside the peers. `python -m benchmarks [FAMILY[.CASE]]...` prints Markdown tables."""
