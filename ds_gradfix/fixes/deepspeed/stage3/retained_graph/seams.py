"""The way into a backward pass that accumulates nothing."""

from .....registry import Seam

AUTOGRAD_GRAD = Seam("torch.autograd:grad")
