"""A STAND-IN for neuronx-distributed, which cannot be imported without the Neuron SDK. It holds none of its code.

It has the names that the patches touch and the faults of 0.6.0, and runs a chain of `layers` on gloo, one on each rank.
A test that passes here shows the patches' logic, not that they fit the real package.
"""

from . import pipeline

__all__ = ["pipeline"]
