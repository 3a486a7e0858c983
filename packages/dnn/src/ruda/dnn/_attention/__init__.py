"""Flash attention: the passes are written once, on an engine for each kind of device."""
