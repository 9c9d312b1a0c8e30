"""What single-process PyTorch makes of the same script, and how far a step is from that."""

import contextlib

import torch

from .models import InjectedFailure, Network, loss_in

RATE = 0.5
# Of the size of the terms that a gradient sums. The model runs in the job's dtype, so only the sums round differently.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def normalised(matrix, steps=0):
    """Stands in for Muon's iteration, which magnifies rounding. It too needs the whole matrix, at any scale."""
    return (matrix.double() / (matrix.double().norm() + 1e-30)).to(matrix.dtype)


class Reference:
    def __init__(self, model, dtype, device, autocast=None):
        self.network, self.dtype, self.autocast = Network(model, is_reference=True).to(device, dtype), dtype, autocast
        self.clear()

    def start_from(self, weights):
        for parameter, weight in zip(self.network.parameters(), weights):
            parameter.data = weight.to(self.dtype)

    def clear(self):
        self.sums = [torch.zeros_like(p, dtype=torch.float64) for p in self.network.parameters()]
        self.sizes, self.reached = [each.clone() for each in self.sums], set()

    def add(self, arguments, share, micro_batches):
        """The loss is divided before the pass, as a job divides it, so that the model rounds alike."""
        self.network.zero_grad()
        with contextlib.suppress(InjectedFailure):
            with torch.autocast(arguments[0].device.type, self.autocast, enabled=self.autocast is not None):
                loss = loss_in(self.network(*arguments))
            (loss / micro_batches).backward()
        for parameter, total, size in zip(self.network.parameters(), self.sums, self.sizes):
            if parameter.grad is not None:
                self.reached.add(parameter)
                total += parameter.grad.double() * share
                size += parameter.grad.double().abs() * share

    def scale(self, factor):
        for each in self.sums + self.sizes:
            each *= factor

    def take_muon_step(self):
        for total, size in zip(self.sums, self.sizes):
            size /= total.norm() + 1e-30
            total.copy_(normalised(total))

    def clip(self, limit):
        self.scale(min(1.0, limit / (float(torch.cat([total.flatten() for total in self.sums]).norm()) + 1e-6)))

    def decay(self, share):
        for parameter, total, size in zip(self.network.parameters(), self.sums, self.sizes):
            if parameter in self.reached:
                total += share * parameter.detach()
                size += share * parameter.detach().abs()

    def worst_miss(self, weights, rate=RATE):
        """The largest error of an update, as a multiple of what rounding explains, with its parameter."""
        misses = []
        for (name, before), after, total, size in zip(self.network.named_parameters(), weights, self.sums, self.sizes):
            before, after = before.detach().double(), after.double()
            weight_rounding = torch.finfo(self.dtype).eps * torch.maximum(before.abs(), after.abs()).norm()
            explained = TOLERANCES[self.autocast or self.dtype] * rate * size.norm() + weight_rounding
            miss = (before - after - rate * total).norm() / explained if before.numel() else torch.zeros(())
            misses.append((float(miss.nan_to_num(nan=torch.inf)), name))
        self.clear()
        return max(misses)
