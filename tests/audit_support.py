"""What the tests of the audit share."""

import sys


def summary(audit):
    return {finding.parameter: (finding.problem, finding.module) for finding in audit.findings}


def hook_count(model):
    """Everything that an audit could leave behind."""
    modules = list(model.modules())
    return (
        sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in modules),
        sum(len(parameter._backward_hooks or ()) for parameter in model.parameters()),
        sum(name in vars(module) for module in modules for name in ("_take_model_step", "finish_grad_sync")),
        len(sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks),
    )
