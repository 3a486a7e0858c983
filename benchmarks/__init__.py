"""ruda timed beside its peers. Run `python -m benchmarks`; `docs/performance.md` has the method."""
