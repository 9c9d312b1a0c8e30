"""Part of the stand-in: each micro-batch goes all the way forward and back before the next."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from .comm import neighbours, recv_from, send


def describe(tensor):
    return SimpleNamespace(shape=tensor.shape, dtype=tensor.dtype, requires_grad=tensor.requires_grad)


def pass_on(message, sender):
    dist.broadcast_object_list(message, sender, neighbours()[sender])


def tensors_in(value):
    return value if isinstance(value, tuple) else (value,)


def required(tensors, complaint):
    if not tensors:
        raise RuntimeError(complaint)
    return tensors


class NxDPPModel:
    def __init__(self, module, num_microbatches, **tracing_options):
        self.pipeline_parallel_rank, self.pipeline_parallel_size = dist.get_rank(), dist.get_world_size()
        self.first, self.last = dist.get_rank() == 0, dist.get_rank() == dist.get_world_size() - 1
        self.local_module, self.num_microbatches = module.layers[dist.get_rank()], num_microbatches
        self.send_op, self.recv_op = send, recv_from
        self.shape_traced = self.training = False
        self.shared_weights_name_to_pg, self.mb_to_inputs_for_grads, self.mb_to_outputs_for_grads = {}, {}, {}
        self.stage_id_to_output_count = [1] * dist.get_world_size()
        neighbours()
        self.create_schedule()

    def create_schedule(self):
        self.train_scheduler = ["receive", "forward", "send", "receive back", "backward"]
        self.train_scheduler += [] if self.first else ["send back"]

    def local_named_parameters(self):
        return self.local_module.named_parameters(prefix=f"layers.{self.pipeline_parallel_rank}")

    def run_train(self, x):
        if not self.shape_traced:
            self._run(x.chunk(self.num_microbatches)[:1], self.train_scheduler[:3], training=False)
            self.shape_traced = True
        self._run(x.chunk(self.num_microbatches), self.train_scheduler, training=True)

    def run_eval(self, x):
        with torch.no_grad():
            self._run(x.chunk(self.num_microbatches), self.train_scheduler[:3], training=False)

    def _run(self, micro_batches, tasks, training):
        self.training = training
        for number, micro_batch in enumerate(micro_batches):
            self.current_mb, self.state = number, micro_batch
            for task in tasks:
                self._INSTRUCTION_MAP[task](self)

    def _fwd_preprocess_task(self):
        if self.first:
            return
        if not self.shape_traced:
            message = [None, None]
            pass_on(message, sender=self.pipeline_parallel_rank - 1)
            self.declared, self.gets_tuple = message
        tensors = [self.recv_op(meta) for meta in self.declared]
        differentiable = [tensor for tensor, meta in zip(tensors, self.declared) if meta.requires_grad]
        self.mb_to_inputs_for_grads[self.current_mb] = differentiable
        self.state = tuple(tensors) if self.gets_tuple else tensors[0]

    def _fwd_step_task(self):
        result = self.local_module(self.state)
        self.current_mb_stage_output = (result, self.current_mb)
        outputs = tensors_in(result if self.last else result[0])
        self.mb_to_outputs_for_grads[self.current_mb] = [tensor for tensor in outputs if tensor.requires_grad]

    def _fwd_postprocess_task(self):
        if self.last:
            return
        (result,) = self.current_mb_stage_output[: self.stage_id_to_output_count[self.pipeline_parallel_rank]]
        if not self.shape_traced:
            message = [list(map(describe, tensors_in(result))), isinstance(result, tuple)]
            pass_on(message, sender=self.pipeline_parallel_rank)
        for tensor in tensors_in(result):
            self.send_op(tensor)

    def _bwd_preprocess_task(self):
        if not self.last:
            outputs = required(self.mb_to_outputs_for_grads[self.current_mb], "it does not contain grads")
            self.grads = [self.recv_op(describe(tensor.detach()), recv_prev=False) for tensor in outputs]

    def _bwd_step_task(self):
        outputs = required(self.mb_to_outputs_for_grads[self.current_mb], "it does not contain outputs")
        torch.autograd.backward(outputs, torch.tensor(1 / self.num_microbatches) if self.last else self.grads)

    def _bwd_postprocess_task(self):
        for tensor in required(self.mb_to_inputs_for_grads[self.current_mb], "it does not contain inputs"):
            required(tensor.grad is not None, "Backward sending grads, but get None")
            self.send_op(tensor.grad, send_next=False)

    _INSTRUCTION_MAP = {  # noqa: RUF012
        "receive": _fwd_preprocess_task,
        "forward": _fwd_step_task,
        "send": _fwd_postprocess_task,
        "receive back": _bwd_preprocess_task,
        "backward": _bwd_step_task,
        "send back": _bwd_postprocess_task,
    }
