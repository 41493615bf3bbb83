"""The callback, beside Lightning's own clipping."""

import functools
import importlib
import inspect
import re
from unittest import mock

import pytest
import torch

lightning = pytest.importorskip("lightning")

from fused_optim import FusedAdamW, convert
from fused_optim.integrations.lightning import FusedStep
from harness import assert_same, python, snapshot
from models import Network, batches

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]

# With this eps, the size of the gradients matters.
OURS = functools.partial(FusedAdamW, lr=1e-2, eps=1e-3)
TORCHS = functools.partial(torch.optim.AdamW, **OURS.keywords)


class Module(lightning.LightningModule):
    def __init__(self, make):
        super().__init__()
        torch.manual_seed(0)
        self.network, self.make, self.places = Network(), make, set()
        self.seen, Module.newest = [], self

    def training_step(self, batch):
        state = self.trainer.optimizers[0].state
        self.places |= {entry["exp_avg"].device.type for entry in state.values()}
        return self.network(batch)

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(
    make, device="cpu", checkpoint=None, callbacks=None, module=Module, plugins=(), **arguments
):
    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        callbacks=[FusedStep()] if callbacks is None else callbacks,
        plugins=[lightning.fabric.plugins.environments.LightningEnvironment(), *plugins],
        **{
            "barebones": True,
            "gradient_clip_val": 0.1,
            "accumulate_grad_batches": 2,
            "max_epochs": 2,
            **arguments,
        },
    )
    trainer.fit(module(make), torch.utils.data.DataLoader(batches(4)), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_the_weights_are_those_of_lightnings_own_clipping(device, algorithm):
    stock = fit(TORCHS, device, callbacks=[], gradient_clip_algorithm=algorithm)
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


def test_statistics_are_collected_and_logged_on_logging_steps_only(device, tmp_path):
    collected = []

    def make(params):
        optimizer = OURS(params, statistics=True)
        optimizer.register_step_post_hook(lambda o, *_: collected.append(o.collects_statistics))
        return optimizer

    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "barebones": False}
    with mock.patch.object(logger, "log_metrics") as log:
        trainer = fit(make, device, logger=logger, log_every_n_steps=2, **quiet)
    [optimizer] = trainer.optimizers
    assert collected == [False, True, False, True]
    assert optimizer.collects_statistics
    assert [call.kwargs["step"] for call in log.call_args_list] == [1, 3]
    last = log.call_args.kwargs["metrics"]
    for key in ("grad_norm", "update_norm", "weight_norm"):
        layers = [value for name, value in last.items() if name.startswith(f"{key}/network")]
        assert 1 < len(layers) < len(optimizer.state)
        torch.testing.assert_close(
            torch.tensor(layers).norm(), optimizer.statistics()[key].norm().cpu()
        )


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_statistics_and_spikes_are_of_the_gradients_before_any_clipping(algorithm):
    class Spiking(Module):
        def training_step(self, batch):
            return super().training_step(batch) * (1e4 if self.global_step == 67 else 1)

        def on_before_optimizer_step(self, optimizer):
            grads = [torch.zeros(1) if p.grad is None else p.grad for p in self.parameters()]
            self.seen = torch.stack([grad.norm() for grad in grads])

    make = functools.partial(OURS, statistics=True, skip_spikes=20)
    arguments = {"gradient_clip_algorithm": algorithm, "gradient_clip_val": 1e-3, "max_epochs": 34}
    loud = {"logger": False, "enable_checkpointing": False, "barebones": False}
    trainer = fit(make, module=Spiking, log_every_n_steps=4, **arguments, **loud)
    [optimizer] = trainer.optimizers
    assert (optimizer.skipped_steps, optimizer.step_skipped) == (1, True)
    torch.testing.assert_close(
        optimizer.statistics()["grad_norm"], trainer.model.seen, rtol=1e-4, atol=0
    )


def logs_of(module, make, tmp_path, **arguments):
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    loud = {"enable_checkpointing": False, "enable_progress_bar": False, "barebones": False}
    arguments = {"accumulate_grad_batches": 1, "log_every_n_steps": 2, **loud, **arguments}
    with mock.patch.object(logger, "log_metrics") as log:
        fit(make, module=module, logger=logger, **arguments)
    return [call.kwargs["metrics"] for call in log.call_args_list]


def test_two_optimizers_that_clip_by_hand_give_each_layers_whole_unclipped_norm(tmp_path):
    class ByHand(Module):
        automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.network(batch))
            grads = [param.grad for param in self.parameters() if param.grad is not None]
            self.seen = torch.nn.utils.get_total_norm(grads)
            for optimizer in self.optimizers():
                self.clip_gradients(optimizer, 1e-3, "norm")
                optimizer.step()

        def configure_optimizers(self):
            return [
                self.make([p for p in self.parameters() if (p.ndim == 2) == each])
                for each in (True, False)
            ]

    last = logs_of(
        ByHand, functools.partial(OURS, statistics=True), tmp_path, gradient_clip_val=None
    )[-1]
    norms = torch.tensor([value for key, value in last.items() if key.startswith("grad_norm/")])
    torch.testing.assert_close(norms.norm(), Module.newest.seen)


@pytest.mark.parametrize(
    ("is_scaled", "options"),
    [
        (False, {"statistics": True, "skip_spikes": 6}),
        (False, {"statistics": True, "skip_nonfinite": True}),
        (False, {"skip_nonfinite": True}),
        (True, {"statistics": True, "skip_spikes": 6}),
        (True, {"statistics": True}),
        (True, {"skip_nonfinite": True}),
    ],
    ids=str,
)
def test_an_infinite_gradient_is_skipped_counted_and_logged(tmp_path, is_scaled, options):
    class Overflowing(Module):
        def on_after_backward(self):
            if self.global_step in (2, 7):
                next(p for p in self.parameters() if p.grad is not None).grad.fill_(torch.inf)

    scaled = lightning.pytorch.plugins.MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0)
    )
    arguments = {"plugins": [scaled]} if is_scaled else {"gradient_clip_algorithm": "value"}
    logs = logs_of(Overflowing, functools.partial(OURS, **options), tmp_path, **arguments)
    assert [each["skipped_steps"] for each in logs] == [0, 1, 1, 2]
    assert not any(value for key, value in logs[-1].items() if key.startswith("update_norm/"))


def test_no_optimizer_of_ours_is_refused():
    with pytest.raises(TypeError, match=r"a fused_optim optimizer.*convert"):
        fit(torch.optim.AdamW)


def assert_follows_lightning(module=Module, callbacks=(), **arguments):
    """Each callback and plugin is given as its class."""

    def run(make, *ours):
        plugins = [each() for each in arguments.get("plugins", ())]
        own = [*ours, *(each() for each in callbacks)]
        return fit(make, callbacks=own, module=module, **{**arguments, "plugins": plugins})

    stock, ours = run(TORCHS), run(lambda params: convert(TORCHS(params)), FusedStep())
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-6)
    torch.testing.assert_close(ours.model.seen, stock.model.seen, rtol=1e-4, atol=0)
    assert ours.optimizers[0].param_groups[0]["lr"] == stock.optimizers[0].param_groups[0]["lr"]


def hooks_of(cls):
    """The installed release's methods that have to do with the gradients or the step."""
    names = {name for name, _ in inspect.getmembers(cls, inspect.isfunction)}
    names -= {*dir(torch.nn.Module), "toggled_optimizer"}
    return sorted(n for n in names if re.search("optimizer|grad|backward|scheduler", n))


def looking(base, name):
    """A subclass that notes the gradients' norm after that method, and then halves them."""

    def override(self, *args, **kwargs):
        result = getattr(super(cls, self), name)(*args, **kwargs)
        module = Module.newest
        if gradients := [p.grad for p in module.parameters() if p.grad is not None]:
            module.seen.append(torch.nn.utils.get_total_norm(gradients).item())
            torch._foreach_mul_(gradients, 0.5)
        return result

    return (cls := type("Looking", (base,), {name: override}))


@pytest.mark.parametrize("name", hooks_of(lightning.LightningModule))
def test_a_hook_of_the_module(name):
    assert_follows_lightning(looking(Module, name))


@pytest.mark.parametrize("name", hooks_of(lightning.Callback))
def test_a_hook_of_a_callback(name):
    assert_follows_lightning(callbacks=[looking(lightning.Callback, name)])


@pytest.mark.parametrize("name", hooks_of(lightning.pytorch.plugins.Precision))
def test_a_hook_of_the_precision_plugin(name):
    assert_follows_lightning(plugins=[looking(lightning.pytorch.plugins.Precision, name)])


class ClipsSometimes(Module):
    def configure_gradient_clipping(self, optimizer, **arguments):
        if self.global_step % 2:
            self.clip_gradients(optimizer, **arguments)


class NeverClips(Module):
    def configure_gradient_clipping(self, optimizer, **arguments):
        pass


class ChangesTheLimit(Module):
    def training_step(self, batch):
        self.trainer.gradient_clip_val = [0.5, None, 0.01, -1][self.global_step]
        return super().training_step(batch)


class ClipsEachBatch(Module):
    def on_after_backward(self):
        self.clip_gradients(self.optimizers())


class Manual(Module):
    def __init__(self, make):
        super().__init__(make)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(self.network(batch))
        self.clip_gradients(self.optimizers(), 0.1)
        self.optimizers().step()  # the gradients stay, as they have been clipped


@pytest.mark.parametrize("module", [ClipsSometimes, NeverClips, ChangesTheLimit, ClipsEachBatch])
def test_the_module_decides_about_clipping(module):
    assert_follows_lightning(module)


def test_manual_optimization():
    assert_follows_lightning(Manual, gradient_clip_val=None, accumulate_grad_batches=1)


@pytest.mark.parametrize("own", [0.05, 2])
def test_both_the_optimizers_limit_and_the_trainers_apply(own):
    stock = fit(TORCHS, callbacks=[], gradient_clip_val=min(own, 0.1))
    ours = fit(functools.partial(OURS, max_grad_norm=own))
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-6)


def test_an_optimizer_stops_clipping_when_the_fit_ends():
    [optimizer] = fit(OURS).optimizers
    optimizer.step()
    assert optimizer.grad_norm is None


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_either_package_gets_the_guards(package):
    pytest.importorskip(package)
    strategies = importlib.import_module(f"{package}.strategies")
    trainer = mock.Mock(optimizers=[OURS([torch.ones(1)])])
    trainer.strategy = object.__new__(strategies.FSDPStrategy)
    with pytest.raises(ValueError, match="cannot be used with FSDPStrategy"):
        FusedStep().on_fit_start(trainer, None)
    trainer.strategy = strategies.SingleDeviceStrategy()
    FusedStep().on_fit_start(trainer, None)
    assert "load_optimizer_state_dict" in vars(trainer.strategy)


def test_a_program_that_has_only_pytorch_lightning():
    pytest.importorskip("pytorch_lightning")
    script = """
import sys; sys.modules["lightning"] = None
import pytorch_lightning as pl, torch, fused_optim
from fused_optim.integrations.lightning import FusedStep
class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        return 4 * self.weight
    def configure_optimizers(self):
        return fused_optim.FusedSGD(self.parameters(), 1.0)
trainer = pl.Trainer(
    accelerator="cpu", callbacks=[FusedStep()], barebones=True, max_epochs=1, gradient_clip_val=2
)
trainer.fit(module := Module(), [0])
print(round(module.weight.item(), 3), trainer.optimizers[0].grad_norm.item())
"""
    assert python("-c", script).stdout.split()[-2:] == ["-2.0", "4.0"]
