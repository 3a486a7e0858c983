"""ruda timed beside its peers. Run `python -m benchmarks`; `docs/users/performance.md` has the method."""
