"""A linear or convolution module as one matrix, and its input as the rows which that matrix multiplies."""

import torch
from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def output_axis(module: nn.Module) -> int:
    return int(type(module).__name__ == "Conv1D")


def is_one_product(module: nn.Module) -> bool:
    """Whether `module` is one matrix product. A grouped or transposed convolution's rows read different inputs."""
    if isinstance(module, nn.modules.conv._ConvNd):
        return isinstance(module, CONVOLUTIONS) and module.groups == 1
    return module.get_parameter("weight").ndim == 2


def matrix_of(module: nn.Module) -> Tensor:
    """The module's weight as a float32 matrix, [outputs, inputs]."""
    return module.get_parameter("weight").data.movedim(output_axis(module), 0).flatten(1).float()


def as_weight(matrix: Tensor, module: nn.Module) -> Tensor:
    """The inverse of `matrix_of`: `matrix` in the shape and dtype of the module's weight."""
    weight = module.get_parameter("weight")
    shaped = matrix.T if output_axis(module) else matrix.reshape(weight.shape)
    return shaped.to(weight.dtype).contiguous()


def rows_of(inputs: Tensor, module: nn.Module) -> Tensor:
    """The module's `inputs` as a matrix, [positions, inputs]. A convolution's are unfolded into patches."""
    if not isinstance(module, CONVOLUTIONS):
        return inputs.reshape(-1, inputs.shape[-1])
    rank = len(module.kernel_size)
    padding = list(module._reversed_padding_repeated_twice)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(module.kernel_size, module.dilation, strict=True)]
    patches = inputs.reshape(-1, *inputs.shape[-rank - 1 :])
    patches = nn.functional.pad(patches, padding, "constant" if module.padding_mode == "zeros" else module.padding_mode)
    for axis, (span, stride, dilation) in enumerate(zip(spans, module.stride, module.dilation, strict=True), start=2):
        if (short := span - patches.shape[axis]) > 0:  # a subclass may do its own padding
            zeros = patches.new_zeros(*patches.shape[:axis], short, *patches.shape[axis + 1 :])
            patches = torch.cat([patches, zeros], axis)
        patches = patches.unfold(axis, span, stride)[..., ::dilation]
    return patches.movedim(1, 1 + rank).flatten(1 + rank).flatten(0, rank)
