"""What gated DeltaNet and Mamba-2 layers have in common."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....utils.exact import exact_log
from ...tensors import StoredTensor
from .source import Source

_LEAST_RATE = 1e-37  # in place of one that the converter rounded to zero


class StateSizes(NamedTuple):
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_size: int  # of all heads
    kernel_size: int

    @property
    def num_channels(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.value_size


def rename_recurrence(layer: Source, new: str) -> StateSizes:
    """Its decay and its convolution's weight."""
    keys = layer.keys
    sizes = StateSizes(
        num_heads=layer.size_of("ssm.time_step_rank", "ssm_dt.bias", 0),
        num_key_heads=keys.size("ssm.group_count"),
        key_dim=keys.size("ssm.state_size"),
        value_size=layer.size_of("ssm.inner_size", "ssm_out.weight", 1),
        kernel_size=layer.size_of("ssm.conv_kernel", "ssm_conv1d.weight", 1),
    )
    if sizes.value_size % sizes.num_heads:
        keys.refuse("ssm.inner_size", f"({sizes.value_size}) is not a multiple of the {sizes.num_heads} heads")
    if sizes.num_heads % sizes.num_key_heads:
        keys.refuse("ssm.group_count", f"({sizes.num_key_heads}) does not divide the {sizes.num_heads} heads")
    shape = (sizes.num_channels, 1, sizes.kernel_size)
    taps = layer.take_reshaped("ssm_conv1d.weight", shape, "ssm.group_count", "ssm.state_size")
    layer.put(f"{new}.conv1d.weight", taps)
    layer.put(f"{new}.A_log", _a_log(layer, sizes.num_heads))
    layer.put(f"{new}.dt_bias", layer.take("ssm_dt.bias"))
    return sizes


def _a_log(layer: Source, num_heads: int) -> StoredTensor:
    """The file has `-exp(A_log)`."""
    stored = layer.take_reshaped("ssm_a", (num_heads,), "ssm.time_step_rank")

    def read() -> NDArray[np.float32]:
        rates = [-float(each) for each in stored.read()]
        if not all(rate >= 0 for rate in rates):
            layer.refuse("ssm_a", "must hold numbers below 0")
        return np.array([exact_log(max(rate, _LEAST_RATE)) for rate in rates], np.float32)

    return StoredTensor(stored.shape, "float32", read)
