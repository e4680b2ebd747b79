"""Published methods for a convolution's norm, in PyTorch as their authors have them.

Each takes an HWIO kernel, the side of its square input and its stride, and pads by half a kernel.
"""

import numpy as np
import torch

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _oihw(kernel: np.ndarray) -> torch.Tensor:
    return torch.tensor(np.asarray(kernel), device=_DEVICE).permute(3, 2, 0, 1).contiguous()


def gram_iteration(kernel: np.ndarray, size: int, stride: int, squarings: int = 4) -> float:
    """Delattre et al. (2023), from above: a Schatten norm of each frequency's matrix.

    The stride is unfolded into channels, and the grid is wide enough to hold the zero padding.
    """
    weights = _oihw(kernel)
    spare = -weights.shape[-1] % stride
    weights = torch.pixel_unshuffle(torch.nn.functional.pad(weights, (0, spare, 0, spare)), stride)
    grid = size // stride + weights.shape[-1] - 1
    blocks = torch.fft.rfft2(weights, s=(grid, grid)).flatten(2).permute(2, 0, 1)
    blocks = blocks.mT if blocks.shape[1] < blocks.shape[2] else blocks
    log_norms = torch.zeros(len(blocks), device=_DEVICE)
    for i in range(squarings + 1):
        norms = torch.linalg.vector_norm(torch.view_as_real(blocks), dim=(1, 2, 3))
        log_norms += norms.log() / 2**i
        if i < squarings:
            blocks = blocks / norms[:, None, None]
            blocks = blocks.mH @ blocks
    return float(log_norms.max().exp())


def power_steps(kernel: np.ndarray, size: int, stride: int, steps: int = 100) -> float:
    """Ryu et al. (2019), from below: the convolution and its transpose in turn."""
    weights, padding = _oihw(kernel), len(kernel) // 2
    generator = torch.Generator(_DEVICE).manual_seed(0)
    x = torch.randn(1, weights.shape[1], size, size, generator=generator, device=_DEVICE)
    for _ in range(steps):
        y = torch.conv2d(x / x.norm(), weights, None, stride, padding)
        x = torch.conv_transpose2d(y / y.norm(), weights, None, stride, padding, stride - 1)
    return float(x.norm())
