"""The back end on PyOpenCL, with the guards that PoCL needs."""
