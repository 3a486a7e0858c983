"""Lightning has a registry of accelerators, but its choices of device and precision know only its own.

`Trainer` and `Fabric` each have a connector that makes those choices, and each is published under two names.
"""

import functools
import os
from typing import Any

import torch
import wrapt

from ruda.torch import _device
from ruda.torch._libraries.choice import is_default, is_ours
from ruda.torch._libraries.patching import Args, Kwargs, Wrapper, on_import, wrap
from ruda.torch._tensors import DEVICE, check_device


def _of_trainer(module: str) -> tuple[str, str]:
    return f"lightning.pytorch.{module}", f"pytorch_lightning.{module}"


def _of_fabric(module: str) -> tuple[str, str]:
    return f"lightning.fabric.{module}", f"lightning_fabric.{module}"


class RudaAccelerator:
    """Lightning's `Accelerator`, less its base class. `devices` counts processes, each with its own `ruda:0`."""

    def __reduce__(self) -> Any:
        return _new_accelerator, (type(self).__bases__[1],)

    def setup_device(self, device: torch.device) -> None:
        if not is_ours(device):
            raise ValueError(f"the ruda accelerator needs a ruda device, got {device}")
        check_device(device)

    def teardown(self) -> None:
        _device.empty_cache()

    def get_device_stats(self, device: Any) -> dict[str, int]:
        meters = _device.memory_allocated, _device.max_memory_allocated, _device.memory_reserved
        return {meter.__name__: meter() for meter in meters}

    @staticmethod
    def parse_devices(devices: Any) -> int:
        if devices in (-1, "-1"):
            return RudaAccelerator.auto_device_count()
        if devices in ([0], (0,), "0,"):
            return 1
        if not str(devices).isdecimal():
            raise ValueError(f"`devices` is the number of processes, since each has one ruda device; got {devices!r}")
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices: Any) -> list[torch.device]:
        return [DEVICE] * RudaAccelerator.parse_devices(devices)

    @staticmethod
    def auto_device_count() -> int:
        """As many as `torchrun` has started here."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    @staticmethod
    def is_available() -> bool:
        return _device.is_available()

    @staticmethod
    def name() -> str:
        return DEVICE.type


@functools.cache
def _accelerator_class(base: type) -> type:
    return type(RudaAccelerator.__name__, (RudaAccelerator, base), {"__module__": __name__})


def _new_accelerator(base: type) -> Any:
    return _accelerator_class(base)()


def _choose_accelerator(check_flags: Any, connector: Any, args: Args, kwargs: Kwargs) -> None:
    check_flags(*args, **kwargs)
    if connector._accelerator_flag in ("auto", "gpu"):
        named = getattr(connector._strategy_flag, "_root_device", None)
        if is_default() if named is None else is_ours(named):
            connector._accelerator_flag = DEVICE.type
    # By that name, the strategy would be made for the CPU.
    if (connector._accelerator_flag, connector._strategy_flag) == (DEVICE.type, "single_device"):
        connector._strategy_flag = "auto"


def _choose_strategy(choose: Any, connector: Any, args: Args, kwargs: Kwargs) -> Any:
    """The strategy for one device is given the CPU, unless the accelerator is CUDA or MPS."""
    strategy = choose(*args, **kwargs)
    if isinstance(connector.accelerator, RudaAccelerator) and not isinstance(strategy, str):
        return type(strategy)(device=DEVICE)
    return strategy


def _autocast_here(plugin_class: Any, flag: str, plugin: str) -> Wrapper:
    """Mixed precision is set up for CUDA, unless a plugin is given. The connectors name those two differently."""

    def choose_precision(choose: Any, connector: Any, args: Args, kwargs: Kwargs) -> Any:
        if isinstance(connector.accelerator, RudaAccelerator) and getattr(connector, plugin) is None:
            precision = getattr(connector, flag)
            if precision in ("16-mixed", "bf16-mixed"):
                setattr(connector, plugin, plugin_class(precision, DEVICE.type))
        return choose(*args, **kwargs)

    return choose_precision


def _extend(module: Any, registry: Any, connector: str, precision_flag: str, precision_plugin: str) -> None:
    """The choice of our accelerator comes last, so that it is not made if anything else does not fit."""
    choose_precision = _autocast_here(module.MixedPrecision, precision_flag, precision_plugin)
    wrapt.wrap_function_wrapper(module, f"{connector}._check_and_init_precision", choose_precision)
    wrapt.wrap_function_wrapper(module, f"{connector}._choose_strategy", _choose_strategy)
    registry.register(DEVICE.type, _accelerator_class(module.Accelerator), description="The ruda device")
    wrapt.wrap_function_wrapper(module, f"{connector}._check_config_and_set_final_flags", _choose_accelerator)


@on_import(*_of_trainer("trainer.connectors.accelerator_connector"))
def _trainer(module: Any) -> None:
    _extend(module, module.AcceleratorRegistry, "_AcceleratorConnector", "_precision_flag", "_precision_plugin_flag")


@on_import(*_of_fabric("connector"))
def _fabric(module: Any) -> None:
    _extend(module, module.ACCELERATOR_REGISTRY, "_Connector", "_precision_input", "_precision_instance")


def _no_device_ids(device_ids: Any, strategy: Any, args: Args, kwargs: Kwargs) -> Any:
    """Given any, the strategy opens a CUDA stream."""
    return None if is_ours(strategy.root_device) else device_ids(*args, **kwargs)


wrap("DDPStrategy.determine_ddp_device_ids", *_of_trainer("strategies.ddp"))(_no_device_ids)
wrap("DDPStrategy._determine_ddp_device_ids", *_of_fabric("strategies.ddp"))(_no_device_ids)
