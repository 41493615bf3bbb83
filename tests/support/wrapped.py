"""torchao's wrappers of a weight."""

import pytest
import torch

WRAPPERS = ["float8", "int8", "bitnet"]


def wrapped(name, weights):
    pytest.importorskip("torchao")
    from torchao.float8.float8_training_tensor import LinearMMConfig
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
    from torchao.prototype import quantized_training as training

    if name == "float8":
        return WeightWithDynamicFloat8CastTensor(weights, LinearMMConfig(), torch.float8_e4m3fn)
    if name == "int8":
        config = training.Int8MixedPrecisionTrainingConfig()
        return training.Int8MixedPrecisionTrainingLinearWeight(weights, config)
    if name == "bitnet":
        return training.BitNetTrainingLinearWeight(weights)
    return training.Int8QuantizedTrainingLinearWeight.from_float(weights)


def plain(tensor):
    return vars(tensor).get("_tensor", vars(tensor).get("_data", tensor))
