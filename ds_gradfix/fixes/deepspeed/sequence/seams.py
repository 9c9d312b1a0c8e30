"""The functions of DeepSpeed's sequence parallelism that patches handle. Each order is outermost first."""

from ....registry import Seam

_TILES = "deepspeed.runtime.sequence_parallel.ulysses_sp"
_LAYER = "deepspeed.sequence.layer"
_TILE_ORDER = ("sequence-tile-recompute", "sequence-tile-gradients")

MLP_FORWARD = Seam(f"{_TILES}:TiledMLP.forward", aliased=False)
MLP_BACKWARD = Seam(f"{_TILES}:TiledMLP.backward", order=_TILE_ORDER, aliased=False)
COMPUTE_FORWARD = Seam(f"{_TILES}:SequenceTiledCompute.forward", order=_TILE_ORDER, aliased=False)
COMPUTE_BACKWARD = Seam(f"{_TILES}:SequenceTiledCompute.backward", aliased=False)

ATTEND = Seam(f"{_LAYER}:DistributedAttention.forward", aliased=False)
EXCHANGE = Seam(f"{_LAYER}:single_all_to_all")

LOSS_FORWARD = Seam(f"{_TILES}:TiledFusedLogitsLoss.forward", aliased=False)
LOSS_BACKWARD = Seam(f"{_TILES}:TiledFusedLogitsLoss.backward", aliased=False)
