import logging

import pytest
import torch


class _Recordings(logging.Handler):
    def __init__(self):
        super().__init__()
        self.explained = []

    def emit(self, record):
        if " graph, " in (text := record.getMessage()):
            self.explained.append(text)


@pytest.fixture(autouse=True)
def recordings():
    """What the logger has said of each recording so far. Dynamo starts afresh, and may not give up on a function."""
    torch.compiler.reset()
    logger, handler = logging.getLogger("ruda.compile"), _Recordings()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield handler.explained
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
