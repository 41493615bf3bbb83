"""Lightning's Trainer, imported as `lightning` or as `pytorch_lightning`."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .._conversion import succession
from .._optimizers.base import FusedOptimizer, core_of
from .._runtime import callers
from .._runtime.overrides import definer_of
from . import _evaluation
from ._observers import step_is_observed
from ._statistics import Logbook

__all__ = ["FusedStep"]

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
# Those that the program uses, or else the first that is installed. Each has its own Callback.
_USED = [name for name in _PACKAGES if name in sys.modules] or [
    _PACKAGES[0 if importlib.util.find_spec("lightning") else 1]
]
# An override of one of these may clip in its own way, or rely on gradients that have been clipped.
_OF_THE_MODULE = (
    *("configure_gradient_clipping", "clip_gradients", "optimizer_step", "lr_scheduler_step"),
    *("on_before_zero_grad", "optimizer_zero_grad"),
)
_OF_THE_PLUGIN = (
    *("_after_closure", "_clip_gradients", "_wrap_closure"),
    *("clip_grad_by_norm", "main_params", "optimizer_step"),
)


class FusedStep(*(importlib.import_module(name).Callback for name in _USED)):  # type: ignore[misc]
    """A callback that moves `gradient_clip_val` into the step of this package's optimizers.

    Other optimizers, clipping by value, and a module that clips in its own way are left to
    Lightning. The callback also keeps offloaded state on the host when the run resumes.

    An optimizer with `statistics=True` collects them on the logging steps only, and each layer's
    norms are logged. A schedule-free optimizer gets the right mode to train, evaluate and save.

    Args:
        evaluate_average: validate, test and predict with the averages of `ema_decay`, which then
            decide the best checkpoint too. Checkpoints keep the weights that are trained.
    """

    def __init__(self, evaluate_average: bool = False) -> None:
        if not isinstance(evaluate_average, bool):
            raise TypeError(f"evaluate_average must be True or False, not {evaluate_average!r}")
        self._evaluates_average = evaluate_average
        self._averages = contextlib.ExitStack()
        self._undo: list[Callable[[], object]] = []
        self._logbook = Logbook()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        strategy, plugin = trainer.strategy, trainer.precision_plugin
        if {cls.__name__ for cls in type(strategy).__mro__} & {"DeepSpeedStrategy", "FSDPStrategy"}:
            raise ValueError(
                f"FusedStep cannot be used with {type(strategy).__name__}, whose optimizers see "
                "only flat shards. Use ModelParallelStrategy"
            )
        if not any(map(_ours, trainer.optimizers)):
            raise TypeError(
                "FusedStep needs configure_optimizers to return a fused_optim optimizer. "
                "fused_optim.convert(optimizer) gives ours in the place of another"
            )
        if self._evaluates_average:
            _averaging(trainer)
            if any(
                getattr(each, "save_weights_only", False) for each in trainer.checkpoint_callbacks
            ):
                raise ValueError(
                    "evaluate_average needs the averages in each checkpoint, so leave out "
                    "save_weights_only"
                )
        saving = functools.partial(_module_state, trainer, strategy.lightning_module_state_dict)
        self._replace(strategy, "lightning_module_state_dict", saving)
        if _is_lightnings(plugin, "clip_gradients"):
            self._replace(plugin, "clip_gradients", functools.partial(_clip, plugin, pl_module))
        if definer_of(strategy, "load_optimizer_state_dict").endswith(".strategies.strategy"):
            self._replace(strategy, "load_optimizer_state_dict", functools.partial(_load, strategy))

    def on_train_batch_start(self, trainer: Any, *_: Any, **__: Any) -> None:
        _set_modes(trainer, trains=True)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        _set_modes(trainer, trains=False)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit":  # otherwise the weights may be those of any checkpoint
            _set_modes(trainer, trains=False)
        for optimizer in _averaging(trainer) if self._evaluates_average else ():
            self._averages.enter_context(_evaluation.averages_of(optimizer))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        """Lightning calls the callbacks that save checkpoints last."""
        self._averages.close()

    on_test_start = on_predict_start = on_validation_start
    on_test_end = on_predict_end = on_validation_end

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning loads the optimizers only to go on fitting."""
        if self._evaluates_average and trainer.state.fn != "fit" and _averaging(trainer):
            _load(trainer.strategy, checkpoint)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if ours := _ours(optimizer):
            # Lightning's own LearningRateMonitor asks in this way.
            is_logged = trainer._logger_connector.should_update_logs  # noqa: SLF001
            self._logbook.before_step(ours, pl_module, is_logged)
            algorithm = trainer.gradient_clip_algorithm or "norm"
            is_clipped = trainer.gradient_clip_val or not _is_lightnings(pl_module, *_OF_THE_MODULE)
            if (
                is_clipped
                and pl_module.automatic_optimization
                and not _can_wait(trainer.precision_plugin, pl_module, optimizer, algorithm)
            ):
                self._logbook.before_clipping(ours)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._logbook.after_steps()
        for optimizer in trainer.optimizers:
            _forget_request(optimizer)
        # The module's own `log` would repeat these values at later steps that have none.
        trainer._logger_connector.log_metrics(self._logbook.take(pl_module))  # noqa: SLF001

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._averages.close()
        for optimizer in trainer.optimizers:
            _forget_request(optimizer)
        self._logbook.after_steps()
        while self._undo:
            self._undo.pop()()

    def _replace(self, owner: Any, name: str, method: Callable[..., object]) -> None:
        vars(owner)[name] = method
        self._undo.append(functools.partial(vars(owner).pop, name, None))


def _ours(optimizer: Any) -> FusedOptimizer | None:
    inner = succession.latest(getattr(optimizer, "optimizer", optimizer))
    return inner if isinstance(inner, FusedOptimizer) else None


def _averaging(trainer: Any) -> list[FusedOptimizer]:
    found = [
        ours for ours in map(_ours, trainer.optimizers) if ours and _evaluation.has_averages(ours)
    ]
    if not found:
        raise ValueError(
            "evaluate_average needs an optimizer with ema_decay, which only `fit` makes"
        )
    return found


def _set_modes(trainer: Any, trains: bool) -> None:
    for optimizer in trainer.optimizers:
        _evaluation.set_mode(_ours(optimizer), trains)


def _module_state(trainer: Any, stock: Callable[[], object]) -> object:
    """Lightning asks for this before it asks the optimizers for their state."""
    _set_modes(trainer, trains=False)
    return stock()


def _forget_request(optimizer: Any) -> None:
    """A GradScaler that skips a step leaves behind what that step was to be told."""
    if ours := _ours(optimizer):
        core_of(ours).trainers_limit = core_of(ours).unclipped = None


def _is_lightnings(owner: Any, *methods: str) -> bool:
    packages = {
        definer_of(owner, name).partition(".")[0] for name in methods if hasattr(owner, name)
    }
    return packages <= {"lightning", "pytorch_lightning", "lightning_fabric"}


def _can_wait(plugin: Any, module: Any, optimizer: Any, algorithm: Any) -> bool:
    """Whether nobody could tell if the step clipped in Lightning's place."""
    return bool(
        algorithm == "norm"
        and isinstance(optimizer, FusedOptimizer)
        and module.automatic_optimization
        and "clip_gradients" in vars(plugin)
        and _is_lightnings(module, *_OF_THE_MODULE)
        and _is_lightnings(plugin, *_OF_THE_PLUGIN)
        and _is_lightnings(module.trainer.strategy, "optimizer_step")
        and all(_is_lightnings(each, "on_before_zero_grad") for each in module.trainer.callbacks)
        and not step_is_observed(optimizer)
    )


def _clip(
    plugin: Any,
    module: Any,
    optimizer: Any,
    clip_val: float = 0.0,
    gradient_clip_algorithm: Any = "norm",
) -> None:
    is_lightnings_call = callers.instance_of(type(module), "configure_gradient_clipping") is module
    if (
        clip_val > 0
        and is_lightnings_call
        and _can_wait(plugin, module, optimizer, gradient_clip_algorithm)
    ):
        core_of(optimizer).trainers_limit = float(clip_val)
        return
    if (
        not module.automatic_optimization
        and (ours := _ours(optimizer))
        and not core_of(ours).unclipped
    ):
        Logbook.before_clipping(ours, getattr(plugin, "scaler", None))
    type(plugin).clip_gradients(plugin, optimizer, clip_val, gradient_clip_algorithm)


def _load(strategy: Any, checkpoint: Mapping[str, Any]) -> None:
    """Lightning would go on to move all state to the GPU. Each optimizer places its own."""
    for optimizer, saved in zip(strategy.optimizers, checkpoint["optimizer_states"], strict=True):
        optimizer.load_state_dict(saved)
