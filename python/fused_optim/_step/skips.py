"""The counts of skipped steps and the history of norms, which `csrc/passes/judge.h` updates."""

from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._options.tables import Tables
from .._runtime import cuda_graphs
from .._tensors import layouts, results, shards
from .request import StepRequest

MOST_IN_A_ROW = 100
_MOST_NAMED = 10


class Skips:
    """Its tensors are beside the first parameter and change in place, so a CUDA graph follows."""

    def __init__(self) -> None:
        self._counts: Tensor | None = None  # in all, and in a row
        self._norms: Tensor | None = None  # from the oldest, with NaN where there is none yet
        self._may_have_skipped = self._may_be_in_a_row = False
        # The steps after which the count in a row could have reached its limit.
        self._steps_to_go = MOST_IN_A_ROW
        self._on_its_way: tuple[Tensor, torch.cuda.Event] | None = None

    @property
    def total(self) -> Tensor:
        if self._counts is None:
            return torch.zeros((), dtype=torch.int64, device=results.CPU)
        return self._counts[0].clone()

    def prepare(self, tables: Tables, has_history: bool) -> None:
        """Makes the tensors, or moves them after the parameters."""
        first = next(tables.params(), None)
        device = results.CPU if first is None else layouts.kernel_device(shards.local_part(first))
        counts, norms = self._counts, self._norms
        if (
            counts is not None
            and counts.device == device
            and (norms is not None or not has_history)
        ):
            return
        cuda_graphs.refuse("the first step that may be skipped: take one step before capturing")
        with torch.inference_mode(False):
            if counts is None:
                counts = torch.zeros(2, dtype=torch.int64, device=device)
            if norms is None and has_history:
                norms = torch.full(
                    (_C.NORMS_REMEMBERED,), torch.nan, dtype=torch.float32, device=device
                )
            self._counts = counts.to(device)
            self._norms = None if norms is None else norms.to(device)
            self._in_a_row = self._counts[1]

    def to_judge(
        self,
        request: StepRequest,
        norm: Tensor | float,
        deviations: float | None,
        skips_nonfinite: bool,
    ) -> tuple[_C.JudgeInputs, Tensor | None]:
        """For a step that may be skipped. The tensor will hold the verdict.

        It is None if the kernels can tell by their own inputs whether to skip.
        """
        assert self._counts is not None
        self._may_have_skipped = self._may_be_in_a_row = True
        gpu = self._counts.get_device()
        if not (deviations or (skips_nonfinite and request.unclipped)):
            return _C.JudgeInputs(gpu, self._counts, None, 0.0, 0.0, 1.0, None), None
        verdict = torch.empty((), dtype=torch.float32, device=self._counts.device)
        judged = request.unclipped.total if request.unclipped else norm, request.scale_of_unclipped
        history = (self._norms, deviations) if deviations else (None, 0.0)
        return _C.JudgeInputs(gpu, self._counts, *history, *judged, verdict), verdict

    def end_the_row(self) -> None:
        """After a step that could not have been skipped."""
        if self._may_be_in_a_row:
            self._in_a_row.zero_()
            self._may_be_in_a_row = False

    def are_too_many(self) -> bool:
        """To be asked after each step that may have been skipped. A GPU answers a step late."""
        if cuda_graphs.is_running():
            return False
        self._steps_to_go = max(self._steps_to_go - 1, 0)
        if self._steps_to_go > 0:
            return False
        if self._on_its_way:  # it is the count before this step
            (copy, event), self._on_its_way = self._on_its_way, None
            event.synchronize()
            self._steps_to_go = MOST_IN_A_ROW - int(copy) - 1
        if self._in_a_row.is_cpu or self._steps_to_go < 0:
            self._steps_to_go = MOST_IN_A_ROW - int(self._in_a_row)
            if self._steps_to_go <= 0:
                self._in_a_row.zero_()
                return True
        elif self._steps_to_go == 0:
            copy = self._in_a_row.to(results.CPU, non_blocking=True)
            self._on_its_way = copy, torch.cuda.current_stream(self._in_a_row.device).record_event()
        return False

    def saved(self) -> dict[str, Any] | None:
        """Plain data, or None if there is nothing to tell."""
        counts = self._counts if self._may_have_skipped else None
        total, in_a_row = (0, 0) if counts is None else counts.tolist()
        norms = [] if self._norms is None else self._norms[self._norms.isfinite()].tolist()
        return {"total": total, "in_a_row": in_a_row, "norms": norms} if total or norms else None

    def restore(self, tables: Tables, saved: dict[str, Any] | None) -> None:
        if saved is None and self._counts is None:
            return
        saved = saved or {"total": 0, "in_a_row": 0, "norms": []}
        self.prepare(tables, bool(saved["norms"]))
        assert self._counts is not None
        self._counts.copy_(torch.tensor([saved["total"], saved["in_a_row"]], device=results.CPU))
        if self._norms is not None:
            norms = [torch.nan] * (len(self._norms) - len(saved["norms"])) + saved["norms"]
            self._norms.copy_(torch.tensor(norms, dtype=torch.float32, device=results.CPU))
        self._may_have_skipped |= saved["total"] > 0
        self._may_be_in_a_row = saved["in_a_row"] > 0
        self._steps_to_go, self._on_its_way = max(MOST_IN_A_ROW - saved["in_a_row"], 0), None


def too_many_error(
    tables: Tables, names: list[str], request: StepRequest, skips_spikes: bool
) -> RuntimeError:
    # A trainer's clipping spreads one NaN to all the gradients.
    before = request.unclipped
    norms = dict(zip(map(id, before.params), before.norms, strict=True)) if before else {}
    faulty = [
        f"{name!r} of shape {tuple(param.shape)}"
        for name, param in zip(names, tables.params(), strict=True)
        if (grad := norms.get(id(param), request.gradient_of(param))) is not None
        and not shards.local_part(grad).isfinite().all()
    ]
    if not faulty:
        cause = "This process's gradients are finite, so "
        cause += (
            "their norm may keep growing, which skip_spikes takes for spikes. Or " * skips_spikes
        )
        cause += "another rank's gradients are not, or the loss scale overflows"
    else:
        # A fault spreads towards the input, so the last parameters are the nearest to its cause.
        cause = f"These parameters' gradients are not finite: {', '.join(faulty[-_MOST_NAMED:])}"
        if len(faulty) > _MOST_NAMED:
            cause += f" and {len(faulty) - _MOST_NAMED} earlier ones"
    return RuntimeError(f"The last {MOST_IN_A_ROW} steps have all been skipped. {cause}")
