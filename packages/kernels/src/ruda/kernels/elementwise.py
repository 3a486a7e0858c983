"""Elementwise operators, each a formula with a rule for its types. `apply` runs one, or inlines it in a formula."""

from ruda.kernels._tensor.elementwise import NUMBER_CLASSES, apply, apply_binary, emit_elementwise, typed_if_alone
from ruda.kernels._tensor.operations import OPERATIONS, harmless
from ruda.kernels._tensor.protocols import refuse_rebinding
from ruda.kernels._tensor.signatures import (
    ANY,
    FLOAT,
    INTEGER,
    NUMBERS,
    ORDERED,
    REAL,
    Described,
    Operation,
    Rule,
    Signature,
    check_category,
    complex_type,
    promoted,
)

__all__ = [
    "ANY",
    "FLOAT",
    "INTEGER",
    "NUMBERS",
    "NUMBER_CLASSES",
    "OPERATIONS",
    "ORDERED",
    "REAL",
    "Described",
    "Operation",
    "Rule",
    "Signature",
    "apply",
    "apply_binary",
    "check_category",
    "complex_type",
    "emit_elementwise",
    "harmless",
    "promoted",
    "refuse_rebinding",
    "typed_if_alone",
]
