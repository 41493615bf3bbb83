"""The callback, beside Lightning's own clipping."""

import functools
from unittest import mock

import pytest
import torch

lightning = pytest.importorskip("lightning")

from fused_optim import FusedAdamW
from fused_optim.integrations.lightning import FusedStep
from harness import assert_same, snapshot
from models import Network, batches

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

# With this eps, the size of the gradients matters.
OURS = functools.partial(FusedAdamW, lr=1e-2, eps=1e-3)


class Module(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.make, self.places = Network(), make, set()

    def training_step(self, batch):
        state = self.trainer.optimizers[0].state
        self.places |= {entry["exp_avg"].device.type for entry in state.values()}
        return self.network(batch)

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(make, device="cpu", checkpoint=None, callbacks=None, **arguments):
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        barebones=True,
        callbacks=[FusedStep()] if callbacks is None else callbacks,
        plugins=lightning.fabric.plugins.environments.LightningEnvironment(),
        **{"gradient_clip_val": 0.1, "accumulate_grad_batches": 2, "max_epochs": 2, **arguments},
    )
    trainer.fit(Module(make), torch.utils.data.DataLoader(batches(4)), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_weights_are_those_of_lightnings_own_clipping(device, algorithm):
    torchs = functools.partial(torch.optim.AdamW, **OURS.keywords)
    stock = fit(torchs, device, callbacks=[], gradient_clip_algorithm=algorithm)
    with mock.patch("torch.nn.utils.clip_grad_norm_", side_effect=AssertionError):
        ours = fit(OURS, device, gradient_clip_algorithm=algorithm)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-6)
    assert algorithm == "value" or ours.optimizers[0].grad_norm > 0.1
    assert "clip_gradients" not in vars(ours.precision_plugin)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
def test_resuming_is_exact_and_leaves_the_state_on_the_host(offloading, tmp_path, precision):
    make = functools.partial(OURS, offload="gradients")
    unbroken = snapshot(fit(make, offloading, precision=precision).optimizers[0])
    fit(make, offloading, precision=precision, max_epochs=1).save_checkpoint(tmp_path / "last")
    resumed = fit(make, offloading, tmp_path / "last", precision=precision)
    assert_same(resumed.optimizers[0], unbroken)
    assert resumed.model.places == {"cpu"}


@pytest.mark.cuda
def test_loss_scaling_with_an_optimizer_that_unscales_for_itself():
    stock = fit(OURS, "cuda", callbacks=[], precision="16-mixed")
    ours = fit(functools.partial(OURS, fuse_grad_scaler=True), "cuda", precision="16-mixed")
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-4)


def test_two_limits_or_no_optimizer_of_ours_are_refused():
    with pytest.raises(ValueError, match=r"gradient_clip_val=0.1, but .* max_grad_norm=2"):
        fit(functools.partial(OURS, max_grad_norm=2))
    with pytest.raises(TypeError, match="a fused_optim optimizer"):
        fit(torch.optim.AdamW)
