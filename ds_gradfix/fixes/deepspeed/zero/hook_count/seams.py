"""The function by which ZeRO's gradient hooks learn how many of them a backward pass will call."""

from .....registry import Seam

COUNT_USED = Seam("deepspeed.runtime.utils:count_used_parameters_in_backward")
