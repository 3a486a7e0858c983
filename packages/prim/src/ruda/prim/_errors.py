"""Errors from the functions that an operator calls on the host, under the operator's own name."""

import contextlib
import re
from collections.abc import Iterator

from ruda.core import RudaError


@contextlib.contextmanager
def blaming(operator: str, argument: str = "data") -> Iterator[None]:
    """An error from within names `operator`, and calls `argument` what `asarray` calls its data."""
    try:
        yield
    except RudaError as error:
        message = str(error).replace("asarray: data", f"asarray: {argument}")
        error.args = (re.sub(r"^\w+:", f"{operator}:", message),)
        raise
