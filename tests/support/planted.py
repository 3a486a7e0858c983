"""Kernels with a bug in them, to show that the checkers can fail."""

from ruda.kernels.dsl import global_id, group_size, kernel, local_array, local_id


@kernel
def missing_barrier(x):
    shared = local_array(x.dtype, group_size())
    shared[local_id()] = x[global_id()]
    x[global_id()] = shared[local_id() // 2]


@kernel
def one_too_far(x):
    x[global_id() + 1] = 0


@kernel
def misaligned_vector(x):
    x.store(4, x.load(1, 4, aligned=True), aligned=True)
