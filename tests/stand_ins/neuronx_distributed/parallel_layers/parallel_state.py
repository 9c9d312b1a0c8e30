"""Part of the stand-in."""

import torch.distributed as dist


def initialize_model_parallel(pipeline_model_parallel_size):
    if pipeline_model_parallel_size != dist.get_world_size():
        raise ValueError("the stand-in runs one stage on each rank")
