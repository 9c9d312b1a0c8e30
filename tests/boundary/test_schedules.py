"""DeepSpeed's own schedules over the strict transport: no deadlock, and every gradient reaches its stage."""

import collections
import weakref

import pytest
import torch
from strict_transport import Deadlock, Network
from support import require

from ds_gradfix.boundary.stage import Stage
from ds_gradfix.fixes import DEEPSPEED

pytestmark = pytest.mark.slow


@pytest.fixture
def schedules():
    require(DEEPSPEED)
    from deepspeed.runtime.pipe import schedule

    return schedule


def on_device(tensor):
    return False


class Worker:
    """Runs a schedule's instructions. Each stage adds its weight; what else it passes on keeps changing."""

    lengths = (1, 2, 3)
    in_band = False

    def __init__(self, transport, schedule, frozen=0):
        self.schedule, self.rank = schedule, schedule.stage_id
        self.dual = type(schedule).__name__.startswith("DualPipe")
        self.weight = torch.ones((), requires_grad=self.rank >= frozen)
        self.stage = Stage(transport, f"stage {self.rank}", self.in_band)
        self.inputs, self.outputs, self.seeds, self.forwards = {}, {}, {}, collections.Counter()
        self.losses = []

    def run(self):
        for peer in [self.rank - 1, self.rank + 1][: 1 + self.dual]:
            if 0 <= peer < self.schedule.stages:
                self.stage.expect_activations(peer, self.schedule.micro_batches)
        for instruction in (instruction for step in self.schedule for instruction in step):
            getattr(self, instruction.name, lambda: None)(**instruction.kwargs)
            if not self.dual:
                self.stage.commit()
        self.stage.finish()
        return self

    def turns(self, phase):
        return self.dual and phase == 0 and self.rank == self.schedule.stages - 1

    def is_last(self, phase):
        return (self.rank, phase) == ((0, 1) if self.dual else (self.schedule.stages - 1, 0))

    def CommitP2P(self):
        self.stage.commit(together=True)

    def LoadMicroBatch(self, buffer_id):
        pass

    def ForwardPass(self, buffer_id, phase=0):
        number = self.forwards[phase]
        self.forwards[phase] += 1
        first, length = (self.rank, phase) == (0, 0), self.lengths[number % 3]
        hidden = (torch.zeros(length) if first else self.inputs.pop(buffer_id).clone()[0]) + self.weight
        outputs = self.outputs[buffer_id] = hidden, hidden * 2 if number % 2 else None, torch.tensor(number)
        if self.turns(phase):
            later = buffer_id + self.schedule.micro_batches
            self.inputs[later] = self.stage.hand_over(buffer_id, later, outputs)
        if self.is_last(phase):
            self.losses.append(hidden.mean().item())

    def BackwardPass(self, buffer_id, phase=0):
        if self.is_last(phase):
            self.outputs[buffer_id][0].mean().backward()
        elif self.turns(phase):
            torch.autograd.backward(*self.stage.hand_back(buffer_id, buffer_id + self.schedule.micro_batches))
        else:
            torch.autograd.backward(*self.seeds.pop(buffer_id))

    def SendActivation(self, buffer_id, phase=0):
        self.stage.send_activations(buffer_id, self.rank + 1 - 2 * phase, self.outputs[buffer_id])

    def RecvActivation(self, buffer_id, phase=0):
        self.stage.receive_activations(
            buffer_id, self.rank - 1 + 2 * phase, lambda x: self.inputs.update({buffer_id: x})
        )

    def SendGrad(self, buffer_id, phase=0):
        self.stage.send_gradients(buffer_id, self.rank - 1 + 2 * phase)

    def RecvGrad(self, buffer_id, phase=0):
        self.stage.receive_gradients(buffer_id, self.rank + 1 - 2 * phase, lambda x: self.seeds.update({buffer_id: x}))


def simulate(kind, stages, micro_batches, frozen=0, training=True, on_host=on_device, **options):
    def work(rank, transport):
        with torch.set_grad_enabled(training):
            return Worker(transport, kind(micro_batches, stages, rank, **options), frozen).run()

    network = Network(stages)
    workers = network.run(work, on_host)
    phases = 1 + workers[0].dual
    assert [loss for worker in workers for loss in worker.losses] == [phases * stages] * micro_batches
    if training:
        gradients = [float(worker.weight.grad) for worker in workers[frozen:]]
        assert gradients == pytest.approx([phases * micro_batches] * (stages - frozen))
    return network


@pytest.mark.parametrize("stages", range(2, 17))
def test_training_never_deadlocks(schedules, stages):
    # A schedule changes its shape where the micro-batches fill the pipeline.
    for micro_batches in range(1, 33) if stages <= 5 else sorted({1, 2, stages - 1, stages, stages + 1, 32}):
        simulate(schedules.TrainSchedule, stages, micro_batches, frozen=micro_batches % 3 * (stages // 3))


@pytest.mark.parametrize("lengths", [(256, 256, 256), (1, 256, 512)], ids=["steady", "outgrowing its frame"])
@pytest.mark.parametrize("stages", [2, 3, 4, 7, 16])
def test_cpu_tensors_in_large_frames_never_deadlock(schedules, monkeypatch, stages, lengths):
    monkeypatch.setattr(Worker, "lengths", lengths)
    for micro_batches in (1, 2, 3, 16, 32):
        frozen = micro_batches % 3 * (stages // 3)
        simulate(schedules.TrainSchedule, stages, micro_batches, frozen=frozen, on_host=torch.is_tensor)


def test_a_sent_frame_is_freed_once_its_gradient_is_back():
    def work(rank, transport):
        stage, frames, send = Stage(transport, f"stage {rank}"), [], transport.send_frame
        transport.send_frame = lambda peer, frame: frames.append(weakref.ref(frame)) or send(peer, frame)
        if rank == 0:
            stage.send_activations(0, 1, torch.ones(256, requires_grad=True))
            stage.commit()
            stage.receive_gradients(0, 1, lambda seeds: None)
            stage.commit()
            return [frame() for frame in frames]
        stage.receive_activations(0, 0, lambda arrival: arrival.clone().sum().backward())
        stage.commit()
        stage.send_gradients(0, 0)
        stage.commit()
        stage.finish()

    assert Network(2).run(work, torch.is_tensor)[0] == [None, None]


@pytest.mark.parametrize("stages", [2, 3, 4, 7, 16])
def test_evaluation_never_deadlocks(schedules, stages):
    for micro_batches in (1, 2, 3, 16, 32):
        simulate(schedules.InferenceSchedule, stages, micro_batches, training=False)


@pytest.mark.parametrize("stages", [2, 3, 4, 5, 8, 16])
def test_dual_pipe_never_deadlocks(schedules, stages):
    if not hasattr(schedules, "DualPipeVSchedule"):
        pytest.skip("this release has no DualPipeV")
    for micro_batches in {2 * stages, 2 * stages + 1, 32}:
        simulate(schedules.DualPipeVSchedule, stages, micro_batches, frozen=micro_batches % 2)
        simulate(schedules.DualPipeVSchedule, stages, micro_batches, training=False, forward_only=True)


@pytest.mark.parametrize("on_host", [on_device, torch.is_tensor])
@pytest.mark.parametrize("stages", [2, 3, 4, 7])
def test_frames_among_the_device_tensors_never_deadlock(schedules, monkeypatch, stages, on_host):
    monkeypatch.setattr(Worker, "in_band", True)
    monkeypatch.setattr(Worker, "lengths", (1, 256, 1024))
    runs = [(schedules.TrainSchedule, count, {"frozen": count % 2}) for count in (1, 2, 3, 8)]
    runs += [(schedules.InferenceSchedule, count, {"training": False}) for count in (1, 8)]
    if dual := getattr(schedules, "DualPipeVSchedule", None):
        runs += [(dual, 2 * stages + extra, {"frozen": extra}) for extra in (0, 1)]
        runs.append((dual, 2 * stages, {"training": False, "forward_only": True}))
    for kind, micro_batches, options in runs:
        network = simulate(kind, stages, micro_batches, on_host=on_host, **options)
        assert {way for (_, _, way), sizes in network.sent.items() if sizes} == {"device"}


def test_a_frozen_prefix_is_sent_nothing(schedules):
    network = simulate(schedules.TrainSchedule, 4, 8, frozen=2)
    backwards = {
        (sender, receiver) for (sender, receiver, _), sizes in network.sent.items() if sizes and sender > receiver
    }
    assert backwards == {(3, 2)}


def test_the_transport_notices_crossed_sends():
    from ds_gradfix.boundary.transport import Transfer

    def send_first(rank, transport):
        transport.move([Transfer(True, 1 - rank, torch.ones(1)), Transfer(False, 1 - rank, torch.ones(1))], False)

    with pytest.raises(Deadlock):
        Network(2).run(send_first, on_device)
