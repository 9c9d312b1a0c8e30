"""The reductions of `zero_quantized_gradients`: the plain one, and the one with error feedback (LoCo)."""

from .....registry import Seam

_MODULE = "deepspeed.runtime.comm.coalesced_collectives"
REDUCE = Seam(f"{_MODULE}:all_to_all_quant_reduce")
REDUCE_WITH_FEEDBACK = Seam(f"{_MODULE}:all_to_all_loco_quant_reduce", optional=True)
