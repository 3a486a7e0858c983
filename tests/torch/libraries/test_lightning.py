import importlib
import pickle

import pytest
import torch
from torch import nn

from ruda.kernels import get_runtime

pytestmark = pytest.mark.host
X = torch.linspace(-1, 1, 60).view(10, 6)
BATCHES = torch.utils.data.DataLoader(X, batch_size=5)
QUIET = dict(logger=False, enable_progress_bar=False, enable_model_summary=False, enable_checkpointing=False)
PRECISIONS = pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("32-true", torch.float32, 1e-5), ("bf16-mixed", torch.bfloat16, 2e-2), ("16-mixed", torch.float16, 2e-3)],
)


@pytest.fixture
def regression(lightning):
    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.losses, self.seen, self.batch_size = nn.Linear(6, 8), [], set(), 1

        def forward(self, x):
            y = self.layer(x)
            self.seen.add((y.device.type, y.dtype))
            loss = y.float().square().mean()
            self.losses.append(loss.item())
            return loss

        def training_step(self, batch):
            self.log("loss", loss := self(batch), on_epoch=True)
            return loss

        def train_dataloader(self):
            return BATCHES

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    return Regression


@pytest.fixture
def expected(lightning, regression):
    lightning.Trainer(accelerator="cpu", max_epochs=2, **QUIET).fit(model := regression())
    assert model.seen == {("cpu", torch.float32)}
    return model.losses


@PRECISIONS
def test_trainer_has_the_cpus_losses(precision, dtype, tolerance, lightning, regression, expected):
    lightning.Trainer(precision=precision, max_epochs=2, **QUIET).fit(model := regression())
    assert model.seen == {("ruda", dtype)}
    assert model.losses == pytest.approx(expected, rel=tolerance)


@PRECISIONS
def test_fabric_has_the_cpus_losses_across_a_checkpoint(precision, dtype, tolerance, lightning, regression, expected):
    losses = []
    for epoch in range(2):
        fabric, module = lightning.Fabric(precision=precision), regression()
        model, optimizer = fabric.setup(module, module.configure_optimizers())
        if epoch:
            fabric.load("state.ckpt", {"model": model, "optimizer": optimizer})
        for batch in fabric.setup_dataloaders(BATCHES):
            optimizer.zero_grad()
            fabric.backward(model(batch))
            optimizer.step()
        fabric.save("state.ckpt", {"model": model, "optimizer": optimizer})
        losses += module.losses
    assert module.seen == {("ruda", dtype)}
    assert losses == pytest.approx(expected, rel=tolerance)


def test_trainer_resumes_from_a_checkpoint(lightning, regression, expected):
    (trainer := lightning.Trainer(max_epochs=1, **QUIET | {"enable_checkpointing": True})).fit(regression())
    saved = trainer.checkpoint_callback.best_model_path
    assert regression.load_from_checkpoint(saved).device.type == "ruda"
    lightning.Trainer(max_epochs=2, **QUIET).fit(model := regression(), ckpt_path=saved)
    assert model.losses == pytest.approx(expected[2:], rel=1e-5)


@pytest.mark.parametrize(
    "path", ["lightning.Trainer", "lightning.Fabric", "pytorch_lightning.Trainer", "lightning_fabric.Fabric"]
)
def test_each_way_to_name_the_device(path):
    package, name = path.split(".")
    make = getattr(importlib.import_module(package), name)
    for accelerator, devices in ("auto", "auto"), ("ruda", 1), ("gpu", [0]), ("ruda", -1):
        strategy = make(accelerator=accelerator, devices=devices).strategy
        assert pickle.loads(pickle.dumps(strategy)).root_device == torch.device("ruda:0")
    with pytest.raises(ValueError, match="number of processes"):
        make(accelerator="ruda", devices=[1])


@pytest.mark.parametrize(("accelerator", "device"), [("auto", "ruda"), ("ruda", "ruda"), ("cpu", "cpu")])
def test_the_strategy_for_one_device_by_its_name(accelerator, device, lightning):
    assert lightning.Trainer(accelerator=accelerator, strategy="single_device").strategy.root_device.type == device


def test_a_strategy_for_the_cpu_keeps_it(lightning):
    trainer = lightning.Trainer(strategy=lightning.pytorch.strategies.SingleDeviceStrategy("cpu"))
    assert trainer.accelerator.name() == "cpu"


def test_the_search_for_a_batch_size_stops_when_memory_runs_out(lightning, regression):
    class Greedy(regression):
        def on_train_start(self):
            if self.batch_size > 2:
                torch.empty(2 * get_runtime().limits.memory_bytes, dtype=torch.uint8, device="ruda")

        def train_dataloader(self):
            return torch.utils.data.DataLoader([X] * 99, batch_size=self.batch_size, collate_fn=lambda _: X[:5])

    tuner = lightning.pytorch.tuner.Tuner(lightning.Trainer(max_epochs=1, **QUIET))
    assert tuner.scale_batch_size(Greedy(), steps_per_trial=1) == 2


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(
    ("name", "connector"),
    [
        ("Trainer", "lightning.pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector"),
        ("Fabric", "lightning.fabric.connector._Connector"),
    ],
)
def test_the_connectors_shims_are_needed(name, connector, lightning, unshim):
    make = getattr(lightning, name)
    unshim(f"{connector}._check_and_init_precision")
    strategy = make(precision="bf16-mixed").strategy
    assert (strategy.precision if name == "Fabric" else strategy.precision_plugin).device == "cuda"
    unshim(f"{connector}._choose_strategy")
    assert make(accelerator="ruda").strategy.root_device.type == "cpu"
    unshim(f"{connector}._check_config_and_set_final_flags")
    assert make().accelerator.name() == "cpu"


def test_ddp_needs_its_shim(lightning, unshim):
    unshim("lightning.pytorch.strategies.DDPStrategy.determine_ddp_device_ids")
    with pytest.raises(RuntimeError, match=r"(?i)cuda|stream"):
        lightning.Trainer(devices=2).strategy._setup_model(nn.Linear(6, 8))
