"""A random generator for each device. Kernels are the CPU's, so its state is lent to the CPU's while one draws."""

import torch

from . import native_calls


class _Generator(torch.Generator):
    def manual_seed(self, seed):
        """A GPU's numbers differ from the CPU's for the same seed."""
        super().manual_seed(seed)
        torch.rand(7, generator=self, device="cpu")
        return self


GENERATORS = tuple(_Generator().manual_seed(67280421310721) for _ in range(native_calls.device_count()))


def exchange_with_the_cpus(device):
    own, cpus = GENERATORS[device].get_state(), torch.default_generator.get_state()
    GENERATORS[device].set_state(cpus)
    torch.default_generator.set_state(own)
