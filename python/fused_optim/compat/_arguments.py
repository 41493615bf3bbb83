"""Descriptions of the arguments that several of the peers' classes and ops share."""

from .. import FusedAdam
from .._options.argument_docs import descriptions_in

OF_CLASSES = descriptions_in(FusedAdam.__doc__) | {
    "model_params": "the tensors to update, or dicts that define groups of them.",
    "adamw_mode": "decouple the weight decay from the gradient, as AdamW does.",
    "adam_w_mode": "decouple the weight decay from the gradient, as AdamW does.",
    "set_grad_none": "whether `zero_grad()` sets the gradients to None, or fills them with zeros.",
    "fp32_optimizer_states": "if False, a group of bfloat16 parameters gets bfloat16 state.",
    "options": "any keyword of the fused_optim class that this class extends.",
}
OF_STEPS = {
    "closure": "a function that computes the loss and its gradients, called before the update.",
    "div_scale": "the gradients are divided by this number, if it is positive.",
    **dict.fromkeys(("grads", "output_params", "scale", "grad_norms", "others"), "must be None."),
}
OF_OPS = OF_CLASSES | {
    "chunk_size": "accepted, and has no effect.",
    "noop_flag": "accepted, and neither read nor written.",
    "beta1": "the decay of the gradients' running mean.",
    "beta2": "the decay of the mean of their squares.",
    "epsilon": "added to the root of that second mean.",
    "step": "the number of this step, from 1.",
    "mode": "0 adds the weight decay to the gradient, and 1 decouples the two.",
    "div_scale": OF_STEPS["div_scale"],
}
