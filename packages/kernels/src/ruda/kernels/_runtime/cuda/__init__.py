"""The back end on PyCUDA and NVRTC."""
