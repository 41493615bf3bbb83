"""The optimizers as their papers and manuals state them, in float64. Shares no code with ours."""

import math


def adam_direction(p, g, state, o, first_share):
    beta1, beta2 = (float(beta) for beta in o["betas"])
    if not o["decoupled_weight_decay"]:
        g = g + o["weight_decay"] * p
    m = state["exp_avg"] = beta1 * state.get("exp_avg", 0) + first_share * g
    v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
    if o.get("amsgrad"):
        v = state["max_exp_avg_sq"] = v.maximum(state.get("max_exp_avg_sq", v))
    if o["bias_correction"]:
        m, v = m / (1 - beta1 ** state["step"]), v / (1 - beta2 ** state["step"])
    direction = m / (v.sqrt() + o["eps"])
    return direction + o["weight_decay"] * p if o["decoupled_weight_decay"] else direction


def adam(p, g, state, o):
    return adam_direction(p, g, state, o, 1 - float(o["betas"][0]))


def lamb(p, g, state, o):
    u = adam_direction(p, g, state, o, 1 - float(o["betas"][0]) if o["grad_averaging"] else 1)
    adapts = (o["use_nvlamb"] or o["weight_decay"] != 0) and p.norm() != 0 and u.norm() != 0
    return u * (p.norm() / u.norm()) if adapts else u


def sgd(p, g, state, o):
    if not o["wd_after_momentum"]:
        g = g + o["weight_decay"] * p
    if o["momentum"] != 0:
        if "momentum_buffer" in state:
            buffer = o["momentum"] * state["momentum_buffer"] + (1 - o["dampening"]) * g
        else:
            buffer = g
        state["momentum_buffer"] = buffer
        g = g + o["momentum"] * buffer if o["nesterov"] else buffer
    return g + o["weight_decay"] * p if o["wd_after_momentum"] else g


def lion(p, g, state, o):
    (beta1, beta2), m = map(float, o["betas"]), state.get("exp_avg", 0)
    state["exp_avg"] = beta2 * m + (1 - beta2) * g
    return (beta1 * m + (1 - beta1) * g).sign() + o["weight_decay"] * p


def adagrad(p, g, state, o):
    g = g + o["weight_decay"] * p
    total = state["sum"] = state.get("sum", o["initial_accumulator_value"]) + g * g
    return g / (total.sqrt() + o["eps"]) / (1 + (state["step"] - 1) * o["lr_decay"])


def orthogonalized(x, rounds, eps=1e-7):
    """Muon's iteration."""
    if x.shape[0] > x.shape[1]:
        return orthogonalized(x.T, rounds, eps).T
    x = x / max(float(x.norm()), eps)
    for a, b, c in rounds:
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def muon_gain(rows, columns):
    return max(1, rows / columns) ** 0.5


_MOMENTS = {"betas": (0.9, 0.999), "decoupled_weight_decay": True, "bias_correction": True}
DEFAULTS = {
    adam: {**_MOMENTS, "eps": 1e-8, "weight_decay": 0},
    lamb: {
        **_MOMENTS,
        "eps": 1e-6,
        "weight_decay": 0.01,
        "grad_averaging": True,
        "use_nvlamb": False,
        "max_grad_norm": 1.0,
    },
    lion: {"betas": (0.9, 0.99), "weight_decay": 0},
    adagrad: {"lr_decay": 0, "weight_decay": 0, "initial_accumulator_value": 0, "eps": 1e-10},
    sgd: {
        "momentum": 0,
        "dampening": 0,
        "weight_decay": 0,
        "nesterov": False,
        "wd_after_momentum": False,
    },
}


def norm(tensors):
    return math.sqrt(sum(float(tensor.double().square().sum()) for tensor in tensors))


def clip_factor(grads, max_norm):
    return min(1.0, max_norm / (norm(grads) + 1e-6)) if max_norm else 1.0


def step(rule, p, g, state, options):
    """Returns the new weights, and advances `state`."""
    state["step"] = state.get("step", 0) + 1
    return p - float(options["lr"]) * rule(p, -g if options.get("maximize") else g, state, options)
