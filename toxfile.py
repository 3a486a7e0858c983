"""Lets tox's environments share a folder, which tox would empty whenever another one used it last."""

from tox.plugin import impl
from tox.tox_env.python.virtual_env.runner import VirtualEnvRunner
from tox.tox_env.register import ToxEnvRegister


class SharingRunner(VirtualEnvRunner):
    @staticmethod
    def id() -> str:
        return "sharing"

    def _setup_env(self) -> None:
        # Comparing also records, so tox finds that the folder is this environment's. It still checks the deps.
        with self.cache.compare({"name": self.name, "type": type(self).__name__}, "ToxEnv"):
            pass
        super()._setup_env()


@impl
def tox_register_tox_env(register: ToxEnvRegister) -> None:
    register.add_run_env(SharingRunner)
