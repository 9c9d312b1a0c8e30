"""Prove a model's own backward pass, with no reference run and without moving a weight.

Each tensor of the real forward pass gets a *tangent*: its derivative along one random direction of the weights. The
inner product of a tensor's gradient and its tangent is its *flux*. A right backward passes on exactly the flux that it
receives, so the flux at the loss, summed over the ranks, must arrive at the weights.

This package records fluxes on one rank. `judging/deep.py` adds them up.
"""
