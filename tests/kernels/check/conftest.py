import json
import os
import sys

import pytest

from tests.support.processes import ROOT


@pytest.fixture(scope="session")
def own_cache(tmp_path_factory):
    """Verdicts must not outlast the run."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def bad_driver(own_cache):
    """Gives the variables of a process in which the kernels named have faults; see `tests/support/bad_driver`."""
    path = os.pathsep.join([str(ROOT / "tests/support/bad_driver"), *sys.path])
    return lambda **faults: {"PYTHONPATH": path, "RUDA_CACHE_DIR": own_cache, "BAD_KERNELS": json.dumps(faults)}
