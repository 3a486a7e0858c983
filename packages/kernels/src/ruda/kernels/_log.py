"""ruda's logger, and `RUDA_LOG`."""

import logging
import os
import warnings

log = logging.getLogger("ruda")


def configure_logging() -> None:
    setting = os.environ.get("RUDA_LOG", "").strip()
    if not setting:
        return
    level = int(setting) if setting.isdecimal() else logging.getLevelNamesMapping().get(setting.upper())
    if level is None:
        warnings.warn(f"RUDA_LOG={setting!r} is ignored; use debug, info, warning or error", stacklevel=2)
        return
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("ruda: %(message)s"))
    log.addHandler(handler)
    log.setLevel(level)
