"""Benchmarks. `tox -e bench` runs them all and rewrites docs/performance.md."""
