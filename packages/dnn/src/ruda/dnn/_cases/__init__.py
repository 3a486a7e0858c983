"""What `ruda check` tries of the neural-network operators and their gradients, each beside its definition in NumPy."""

from ruda.dnn._cases import attention, images, products, rows, sequences

FAMILIES = {
    "matmul": products.MATMUL,
    "convolution": products.CONVOLUTION,
    "tensor-cores": products.TENSOR_CORES,
    "attention": attention.CASES,
    "norms": rows.NORMS,
    "softmax": rows.SOFTMAX,
    "pooling": images.POOLING,
    "sampling": images.SAMPLING,
    "ctc": sequences.CTC,
    "bags": sequences.BAGS,
}
TIMINGS = [*products.TIMINGS, *attention.TIMINGS, *rows.TIMINGS]
