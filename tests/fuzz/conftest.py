import pytest


@pytest.fixture
def trials(request):
    """`trials(n)` numbers the trials of a test: `n` of them, unless --fuzz says how many."""
    first, count = request.config.getoption("--fuzz-from"), request.config.getoption("--fuzz")
    return lambda quick: range(first, first + (count or quick))
