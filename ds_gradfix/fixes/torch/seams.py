"""The functions of torch.distributed that patches handle."""

from ...registry import Seam

_C10D = "torch.distributed.distributed_c10d"

# The public functions stay unwrapped, since torch.compile knows them by identity. Nothing aliases these seams, which
# spares every `import torch` a search through the loaded modules.
CHECK_OP = Seam(f"{_C10D}:_check_op", aliased=False)
CHECK_BATCH = Seam(f"{_C10D}:_check_p2p_op_list", aliased=False)
DESCRIBE_OP = Seam(f"{_C10D}:P2POp.__repr__", aliased=False)
GATHER_BACKWARD = Seam("torch.distributed.nn.functional:_AllGather.backward", aliased=False)
