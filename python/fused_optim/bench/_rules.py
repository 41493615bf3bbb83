"""Built-in optimizers restated with @rule, as a user would write them."""

import torch
from torch import Tensor

from .. import State, orthogonalize, rule


@rule(state=["exp_avg", "exp_avg_sq"])
def AdamWRule(
    p: Tensor, g: Tensor, m: Tensor, v: Tensor, *, step: int, lr: float, weight_decay: float
) -> tuple[Tensor, Tensor, Tensor]:
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    change = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
    return p - lr * (change + weight_decay * p), m, v


@rule(state=["exp_avg", "exp_avg_sq"])
def LambRule(
    p: Tensor, g: Tensor, m: Tensor, v: Tensor, *,
    step: int, lr: float = 1e-3, weight_decay: float = 0.01,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    change = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-6) + weight_decay * p
    ratio = torch.where((p.norm() > 0) & (change.norm() > 0), p.norm() / change.norm(), 1.0)
    return p - lr * ratio * change, m, v


@rule(
    state={
        "row_var": State(shape="rows"),
        "col_var": State(shape="columns"),
        "variance": State(nonnegative=True),
    }
)
def AdafactorRule(
    p: Tensor, g: Tensor, row: Tensor, column: Tensor, variance: Tensor, *,
    step: int, lr: float = 0.01, eps: float = 2**-23, weight_decay: float = 0.0,
) -> tuple[Tensor, ...]:  # fmt: skip
    share = step**-0.8
    if p.ndim >= 2:
        row = row.lerp((g * g).mean(-1, keepdim=True), share)
        column = column.lerp((g * g).mean(-2, keepdim=True), share)
        relative = row / row.mean(-2, keepdim=True).clamp(min=eps)
        update = g * (relative.rsqrt() * column.rsqrt()).clamp(max=1 / eps)
    else:
        variance = variance.lerp(g * g, share)
        update = g / variance.sqrt().clamp(min=eps)
    size, excess = (each.square().mean().sqrt() for each in (p, update))
    rate = min(lr, step**-0.5) * size.clamp(min=1e-3) / excess.clamp(min=1)
    return p - (rate * update + lr * weight_decay * p), row, column, variance


# The schedule of Amsel et al. (2025) for five rounds, with dion's margin. dion also divides
# the first round's input by 1.02.
POLAR_EXPRESS = (
    (8.156554524902461 / 1.02, -22.48329292557795 / 1.02**3, 15.878769915207462 / 1.02**5),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


@rule(state={"momentum": State(), "variance": State(shape="rows")})
def NorMuonRule(
    p: Tensor, g: Tensor, m: Tensor, v: Tensor, *, lr: float, weight_decay: float
) -> tuple[Tensor, Tensor, Tensor]:
    m = m.lerp(g, 0.05)
    u = orthogonalize(g.lerp(m, 0.95), coefficients=POLAR_EXPRESS)
    squares = u.square().mean(-1, keepdim=True)
    v = v.lerp(squares, 0.05)
    factor = 1 / (v.sqrt() + 1e-8)
    factor = factor * (squares.sum() / (squares * factor**2).sum().clamp(min=1e-16)).sqrt()
    gain = (p.size(0) / p.size(1)) ** 0.5
    return p - lr * (gain * factor * u + weight_decay * p * (u * p >= 0)), m, v
