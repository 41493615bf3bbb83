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
    if o.get("cautious_weight_decay"):
        p = p * (direction * p >= 0)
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


def deepspeed_lamb(p, g, state, o):
    (beta1, beta2), step = o["betas"], state["step"]
    u = adam(p, g, state, {**o, "bias_correction": False})
    ratio = float(p.norm() / u.norm()) if p.norm() != 0 and u.norm() != 0 else 1
    ratio = min(max(ratio, o["min_coeff"]), o["max_coeff"])
    return math.sqrt(1 - beta2**step) / (1 - beta1**step) * ratio * u


def deepspeed_adagrad(p, g, state, o):
    g = g + o["weight_decay"] * p
    total = state["exp_avg_sq"] = state.get("exp_avg_sq", 0) + g * g
    return g / (total.sqrt() + o["eps"])


def mean(tensor, dim=None):
    """The mean of no elements is zero."""
    if dim is None:
        return float(tensor.sum()) / max(tensor.numel(), 1)
    return tensor.sum(dim, keepdim=True) / max(tensor.shape[dim], 1)


def adafactor(p, g, state, o):
    """torch's form, or that of transformers if `scale_parameter` is off."""
    is_torchs, share = o["scale_parameter"], state["step"] ** o["beta2_decay"]
    added, least = (0, o["eps"][0]) if is_torchs else (o["eps"][0], 0)

    def advance(key, square):
        state[key] = (1 - share) * state.get(key, 0) + share * (square + added)
        return state[key]

    if p.ndim < 2:
        variance = advance("variance", g * g)
    else:
        rows, columns = advance("row_var", mean(g * g, -1)), advance("col_var", mean(g * g, -2))
        variance = rows * columns / mean(rows, -2).clamp(min=least)
    u = g / variance.sqrt().clamp(min=least)
    u = u / max(1, math.sqrt(mean(u * u)) / o["d"])
    if is_torchs:  # its rate is at most the inverse root of the count
        u = u * max(o["eps"][1], math.sqrt(mean(p * p)))
        u = u / max(1, float(o["lr"]) * math.sqrt(state["step"]))
    return u + o["weight_decay"] * p


def cautious_adamw(p, g, state, o):
    u = adam(p, g, state, {**o, "weight_decay": 0})
    agrees = (state["exp_avg"] * g > 0).double()
    return u * agrees / max(mean(agrees), 1e-3) + o["weight_decay"] * p


def stable_adamw(p, g, state, o):
    step = state["step"]
    betas = [beta * (1 - beta ** (step - 1)) / (1 - beta**step) for beta in o["betas"]]
    u = adam(p, g, state, {**o, "betas": betas, "bias_correction": False})
    return u / max(1, math.sqrt(mean(g * g / state["exp_avg_sq"].clamp(min=o["eps"] ** 2))))


def ademamix(p, g, state, o):
    """Without its warm-ups."""
    (beta1, beta2, beta3), slow = o["betas"], state.get("exp_avg_slow", 0)
    u = adam(p, g, state, {**o, "betas": (beta1, beta2)})
    slow = state["exp_avg_slow"] = beta3 * slow + (1 - beta3) * g
    root = (state["exp_avg_sq"] / (1 - beta2 ** state["step"])).sqrt()
    return u + o["alpha"] * slow / (root + o["eps"])


def novograd(p, g, state, o):
    (beta1, beta2), square, v = o["betas"], g.square().sum(), state.get("exp_avg_sq", 0)
    v = state["exp_avg_sq"] = square if v == 0 else beta2 * v + (1 - beta2) * square
    term = g / (v.sqrt() + o["eps"]) + o["weight_decay"] * p
    state["exp_avg"] = beta1 * state.get("exp_avg", 0) + term
    return state["exp_avg"]


def came(p, g, state, o):
    def running(key, beta, values):
        state[key] = beta * state.get(key, 0) + (1 - beta) * values
        return state[key]

    def factored(stem, beta, values):
        rows = running(f"{stem}_row", beta, values.mean(-1, keepdim=True))
        columns = running(f"{stem}_col", beta, values.mean(-2, keepdim=True))
        return rows * columns / rows.mean(-2, keepdim=True)

    (beta1, beta2, beta3), is_matrix = o["betas"], p.ndim >= 2
    u = g / (factored if is_matrix else running)("exp_avg_sq", beta2, g * g + o["eps"][0]).sqrt()
    u = u / max(1, math.sqrt(mean(u * u)) / o["clip_threshold"])
    m = running("exp_avg", beta1, u)
    if is_matrix:
        m = m / factored("exp_avg_res", beta3, (u - m) ** 2 + o["eps"][1]).sqrt()
    return m + o["weight_decay"] * p


def prodigy(items, groups):
    """With its default flags."""
    o = groups[0]
    (beta1, beta2), d = o["betas"], o.get("d", o["d0"])
    numerator, denominator = math.sqrt(beta2) * o.get("d_numerator", 0), 0
    for p, g, state, group in items:
        share = d / o["d0"] * d * float(group["lr"])
        state.update(dict.fromkeys(("exp_avg", "exp_avg_sq", "s"), 0 * p) | {"p0": p} | state)
        if not share:
            continue
        numerator += share * float((g * (state["p0"] - p)).sum())
        state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * d * g
        state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * (d * g) ** 2
        state["s"] = math.sqrt(beta2) * state["s"] + share * g
        denominator += float(state["s"].abs().sum())
    if not denominator:
        return [p for p, *_ in items]
    o["d"], o["d_numerator"] = max(d, numerator / denominator), numerator
    return [
        p
        - d
        * float(group["lr"])
        * (s["exp_avg"] / (s["exp_avg_sq"].sqrt() + o["d"] * o["eps"]) + group["weight_decay"] * p)
        for p, _, s, group in items
    ]


def schedule_free(items, groups):
    """Without its warm-up. It goes by way of the average x, which we never compute in a step."""
    for o in groups:
        o["k"], o["lr_max"] = o.get("k", 0) + 1, max(o.get("lr_max", 0), float(o["lr"]))
        o["weight_sum"] = o.get("weight_sum", 0) + o["lr_max"] ** 2
    new = []
    for y, g, state, o in items:
        (beta1, beta2), z = o["betas"], state.get("z", y)
        x = (y - (1 - beta1) * z) / beta1
        v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * g * g
        u = g / ((v / (1 - beta2 ** o["k"])).sqrt() + o["eps"]) + o["weight_decay"] * y
        z = state["z"] = z - float(o["lr"]) * u
        x = x + (z - x) * (o["weight_sum"] and o["lr_max"] ** 2 / o["weight_sum"])
        new.append(beta1 * x + (1 - beta1) * z)
    return new


def prodigy_plus(items, groups):
    """While `d` stays at d0, so that the samples have no effect. The package tests the estimate."""
    for o in groups:
        if any(group is o for *_, group in items):
            o["weight_sum"] = o.get("weight_sum", 0) + float(o["lr"]) ** 2
    new = []
    for y, g, state, o in items:
        (beta1, beta2), z, d = o["betas"], state.get("z", y), o["d0"]

        def running(key, values, state=state, beta2=beta2):
            state[key] = beta2 * state.get(key, 0) + (1 - beta2) * values
            return state[key]

        if y.ndim >= 2 and max(y.shape) >= 32:
            down, across = sorted(sorted(range(y.ndim), key=y.size)[-2:])
            rows = running("exp_avg_sq_row", (d * g).square().mean(across, keepdim=True))
            columns = running("exp_avg_sq_col", (d * g).square().mean(down, keepdim=True))
            is_tall = y.size(down) > y.size(across)
            v = rows * columns / ((columns if is_tall else rows.mean(down, keepdim=True)) + 1e-30)
        else:
            v = running("exp_avg_sq", (d * g).square())
        u = d * g / (v.sqrt() + d * o["eps"])
        u = u / max(1, mean(u * u)) ** 0.25 + o["weight_decay"] * y
        x = (y - (1 - beta1) * z) / beta1
        z = state["z"] = z - d * float(o["lr"]) * u
        x = x + (z - x) * (o["weight_sum"] and float(o["lr"]) ** 2 / o["weight_sum"])
        new.append(beta1 * x + (1 - beta1) * z)
    return new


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


def _muon_family(own):
    """`own` takes the orthogonalised momentum, and gives the change of the flattened weights."""

    def change(p, g, state, o):
        if not o["use_muon"]:
            return adam(p, g, state, {**o, **_MOMENTS, "betas": (0.9, 0.95), "eps": 1e-8})
        beta = o["momentum"]
        b = state["momentum_buffer"] = beta * state.get("momentum_buffer", 0) + (1 - beta) * g
        x = (beta * b + (1 - beta) * g if o["nesterov"] else b).flatten(1)
        least = o["eps"] if change is muon else 1e-7
        x = orthogonalized(x, [o["ns_coefficients"]] * o["ns_steps"], least)
        return own(p, x, state, o).reshape(p.shape)

    return change


def _by_rows(p, values):
    """In the shape of a parameter's state for each row."""
    return values.expand(len(p), 1).reshape(len(p), *[1] * (p.ndim - 1))


@_muon_family
def muon(p, x, state, o):
    if (beta2 := o.get("beta2")) is not None:
        v = beta2 * state.get("variance_neuron", 0) + (1 - beta2) * _by_rows(p, mean(x * x, 1))
        state["variance_neuron"] = v
        y = x / (v.flatten(1).sqrt() + 1e-8)
        x = y * x.norm() / max(float(y.norm()), 1e-8)
    matches_adamw = o["adjust_lr_fn"] == "match_rms_adamw"
    gain = 0.2 * math.sqrt(max(x.shape)) if matches_adamw else muon_gain(*x.shape)
    return gain * x + o["weight_decay"] * p.flatten(1)


@_muon_family
def adamuon(p, x, state, o):
    x = x.reshape(p.shape)
    v = state["exp_avg_sq"] = o["beta2"] * state.get("exp_avg_sq", 0) + (1 - o["beta2"]) * x * x
    y = x / (v.sqrt() + o["eps"])
    return 0.2 * math.sqrt(p.numel()) * y / (y.norm() + o["eps"]) + o["weight_decay"] * p


@_muon_family
def hyperball(p, x, state, o):
    radius = state.setdefault("radius", _by_rows(p, p.norm()))
    if not (radius.any() and (lr := float(o["lr"]))):
        return x
    radius = radius.flatten()[0]
    moved = p - lr * radius * x.reshape(p.shape) / max(float(x.norm()), 1e-15)
    return (p - radius * moved / max(float(moved.norm()), 1e-15)) / lr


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
    adafactor: {"beta2_decay": -0.8, "d": 1.0, "weight_decay": 0, "scale_parameter": True},
    muon: {
        "use_muon": True,
        "momentum": 0.95,
        "nesterov": True,
        "ns_coefficients": (3.4445, -4.775, 2.0315),
        "ns_steps": 5,
        "eps": 1e-7,
        "adjust_lr_fn": None,
        "weight_decay": 0.1,
    },
    deepspeed_lamb: {**_MOMENTS, "eps": 1e-8, "min_coeff": 0.01, "max_coeff": 10},
    deepspeed_adagrad: {"eps": 1e-10},
    cautious_adamw: {**_MOMENTS, "eps": 1e-8},
    stable_adamw: {**_MOMENTS, "betas": (0.9, 0.99), "eps": 1e-6},
    ademamix: {**_MOMENTS, "betas": (0.9, 0.999, 0.9999), "alpha": 5, "eps": 1e-8},
    novograd: {"betas": (0.95, 0.98), "eps": 1e-8},
    came: {"betas": (0.9, 0.999, 0.9999), "eps": (1e-30, 1e-16), "clip_threshold": 1},
    prodigy: {"betas": (0.9, 0.999), "eps": 1e-8},
    prodigy_plus: {"betas": (0.9, 0.99), "eps": 1e-8},
    schedule_free: {"betas": (0.9, 0.999), "eps": 1e-8},
}
DEFAULTS[adamuon] = {**DEFAULTS[muon], "beta2": 0.95, "eps": 1e-8}
DEFAULTS[hyperball] = {**DEFAULTS[muon], "eps": None}


def norm(tensors):
    return math.sqrt(sum(float(tensor.double().square().sum()) for tensor in tensors))


def clip_factor(grads, max_norm):
    return min(1.0, max_norm / (norm(grads) + 1e-6)) if max_norm else 1.0


def step(rule, p, g, state, options):
    """Returns the new weights, and advances `state`."""
    state["step"] = state.get("step", 0) + 1
    return p - float(options["lr"]) * rule(p, -g if options.get("maximize") else g, state, options)


def steps(rule, items, groups):
    """As `step`, for the weights, gradient, state and group of each parameter.

    Three rules take all parameters at once, and keep further state in the groups.
    """
    if rule not in (prodigy, prodigy_plus, schedule_free):
        return [step(rule, *item) for item in items]
    for *_, state, _ in items:
        state["step"] = state.get("step", 0) + 1
    return rule([(p, -g if o.get("maximize") else g, s, o) for p, g, s, o in items], groups)
