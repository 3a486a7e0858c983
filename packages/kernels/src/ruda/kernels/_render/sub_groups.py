"""Shuffles in OpenCL C, through whichever means the driver's compiler has.

OpenCL promises neither the size of a kernel's sub-groups nor which work-items they hold, so neither is assumed. The
kernel tests the size that it was compiled to, which is a constant to the compiler, and numbers its items by their
places in the sub-groups. That gives each number once, because all sub-groups but the last have the same size.

AMD's own driver has no shuffle extension. Its hardware fills waves in the order of the local ids, and `ds_swizzle`
exchanges within each 32 lanes of a wave of either size.
"""

PRELUDE = """\
#if defined(__AMDGCN__) && defined(__has_builtin)
#if __has_builtin(__builtin_amdgcn_ds_swizzle)
#define ruda_shuffle_xor(x, mask) (uint)__builtin_amdgcn_ds_swizzle((int)(x), (mask) << 10 | 31)
#define ruda_shuffles(items) 1
#define ruda_local_id() get_local_id(0)
#endif
#elif defined(cl_intel_subgroups)
#define ruda_shuffle_xor(x, mask) intel_sub_group_shuffle_xor(x, mask)
#elif defined(cl_khr_subgroup_shuffle) && __OPENCL_C_VERSION__ >= 200
#if defined(cl_khr_subgroups)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif
#if defined(cl_khr_subgroups) || defined(__opencl_c_subgroups)
#define ruda_shuffle_xor(x, mask) sub_group_shuffle_xor(x, mask)
#endif
#endif
#if !defined(ruda_shuffle_xor)
#define ruda_shuffle_xor(x, mask) (x)
#define ruda_shuffles(items) 0
#define ruda_local_id() get_local_id(0)
#elif !defined(ruda_shuffles)
#define ruda_shuffles(items) (get_max_sub_group_size() % (items) == 0)
#define ruda_local_id() (get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id())
#endif
"""
