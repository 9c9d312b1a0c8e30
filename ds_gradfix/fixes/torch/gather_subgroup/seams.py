"""The backward of torch.distributed's differentiable all-gather."""

from ....registry import Seam

GATHER_BACKWARD = Seam("torch.distributed.nn.functional:_AllGather.backward", aliased=False)
