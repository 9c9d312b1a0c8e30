"""The methods of `PipelineModule` that connect tied layers, and look their weights up by name."""

from .....registry import Seam

_MODULE = "deepspeed.runtime.pipe.module:PipelineModule"
CONNECT = Seam(f"{_MODULE}._index_tied_modules")
BROADCAST = Seam(f"{_MODULE}._synchronize_tied_weights")
LIST_WEIGHTS = Seam(f"{_MODULE}.get_tied_weights_and_groups")
SUM_GRADIENTS = Seam(f"{_MODULE}.allreduce_tied_weight_gradients")
