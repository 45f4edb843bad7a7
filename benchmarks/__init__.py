"""Timings and accuracy studies. Each module runs with `python -m benchmarks.NAME`; see docs/speed.md."""
