"""Which loops over `.grad` count as a clear, once ZeRO has emptied it."""

import pytest
import torch

from ds_gradfix.views.clear_watch import ClearWatch

LOOPS = {
    "if p.grad is not None: p.grad = None": True,
    "if p.grad is not None: del p.grad": True,
    "if p.grad is not None: p.grad.zero_()": True,
    "if p.grad is not None: p.grad.data.zero_()": True,
    "if p.grad is not None: p.grad.detach_(); p.grad.zero_()": True,
    "if p.grad is None: continue\n p.grad = None": True,
    "if p.grad is not None: print(p.grad.norm())": False,
    "if p.grad is not None: print(p.grad)\n other.zero_()": False,
    "if p.grad is not None: p.grad[0].zero_()": False,
    "if p.grad is not None: p.grad = other": False,
    "if p.grad is not None and p.grad.isnan().any(): p.grad = None": False,
    "if p.grad is not None:\n  if p.grad.norm() > 9: p.grad.zero_()": False,
}


@pytest.mark.parametrize("body", LOOPS)
def test_only_a_clear_that_is_sure_to_follow_counts(body):
    parameters = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
    watch = ClearWatch()
    exec(f"for p in parameters:\n {body}", {"parameters": parameters, "other": torch.ones(1)})
    certain, possible = watch.clears_among(parameters)
    assert (len(certain), len(possible)) == ((2, 0) if LOOPS[body] else (0, 2))
