"""The front end of `jit`: what a Python function is passed, captures, changes and returns."""
