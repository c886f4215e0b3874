"""Plays the pipeline schedules pass by pass, with an object for every tensor that Megatron refers to."""

from collections import deque
from types import SimpleNamespace

from memtwin.tape.autograd import Tape


class Stage:
    """`chunks` has each chunk's `Passes`, and `size` is that of the hidden states. With `first` it is in step 1."""

    def __init__(self, chunks, size, first):
        self.chunks, self.size, self.first = chunks, size, first
        self.tape, self.peaks, self.begun, self.left_over = Tape(), [], set(), []
        self.in_flight = [deque() for _ in chunks]
        # Each chunk still has its last input of the step before.
        self.latest_input = [self.tensor(self.tensor()) if passes.receives else None for passes in chunks]

    def tensor(self, grad=None):
        return SimpleNamespace(storage=self.tape.storage(self.size), grad=grad)

    def level(self):
        return sum(self.tape.log) - (self.first.absent[len(self.begun)] if self.first else 0)

    def forward(self, chunk, received):
        """Gives the output, and its graph, which refers to the input."""
        passes, self.latest_input[chunk] = self.chunks[chunk], received
        is_very_first = self.first and not self.peaks and len(self.chunks) == 1
        self.peaks.append(self.level() + (self.first.forward if is_very_first else passes.forward.peak))
        self.in_flight[chunk].append((received, self.tape.storage(passes.in_flight - self.size * passes.receives)))
        return self.tensor() if passes.sends else None, [received]

    def backward(self, chunk):
        passes, is_new = self.chunks[chunk], self.first and chunk not in self.begun
        self.peaks.append(self.level() + (self.first.backward[len(self.begun)] if is_new else passes.backward.peak))
        self.begun.add(chunk)
        received, _ = self.in_flight[chunk].popleft()
        if received:
            received.grad = self.tensor()
        if passes.left_over:
            self.left_over += received, self.tape.storage(passes.left_over - 2 * self.size)
        return received and received.grad

    def result(self):
        """The highest level of any pass, and what the chunks keep once the schedule's own variables are gone."""
        kept = [tensor for received in self.latest_input if received for tensor in (received, received.grad)]
        return max(self.peaks), sum(tensor.storage.bytes for tensor in kept)


def one_forward_one_backward(passes, size, stage, stages, micro_batches, first=None):
    rank, held = Stage([passes], size, first), SimpleNamespace()
    warm_up, graphs = min(stages - stage - 1, micro_batches), deque()

    def forward():
        held.input = rank.tensor() if passes.receives else None
        # The output's storage is emptied as soon as it is sent.
        _, held.graph = rank.forward(0, held.input)
        graphs.append(held.graph)

    def backward():
        held.input, held.graph = None, graphs.popleft()
        held.gradient = rank.tensor() if passes.sends else None
        held.input_gradient = rank.backward(0)

    for _ in range(warm_up):
        forward()
    for _ in range(micro_batches - warm_up):
        forward()
        backward()
    for _ in range(warm_up):
        backward()
    return rank.result()


def interleaved(chunks, size, stage, stages, micro_batches, group, overlaps, prefetches, first=None):
    rank, count = Stage(chunks, size, first), len(chunks)
    order = [
        chunk
        for start in range(0, micro_batches, group)
        for chunk in range(count)
        for _ in range(min(group, micro_batches - start))
    ]
    total = len(order)
    warm_up = min(2 * (stages - stage - 1) + (count - 1) * group, total)
    is_first, is_last = stage == 0, stage == stages - 1
    inputs, gradients = ([deque() for _ in chunks] for _ in range(2))
    tensor = rank.tensor

    def turn_to_receive(k, leads):
        """Whose turn the tensor is for that arrives with pass `k`. A leading stage gets it from the lap before."""
        if not leads:
            return order[k + 1] if k + 1 < total else None
        sent = k - stages + 1
        return order[sent] + 1 if sent >= 0 and order[sent] + 1 < count and k + 1 < total else None

    def receive_input(k):
        if (turn := turn_to_receive(k, is_first)) is not None:
            inputs[turn].append(tensor())
            return inputs[turn][-1]
        return None

    def receive_gradient(k):
        if (turn := turn_to_receive(k, is_last)) is not None:
            gradients[count - 1 - turn].append(tensor())
            return gradients[count - 1 - turn][-1]
        return None

    def forward(k):
        chunk = order[k]
        return rank.forward(chunk, inputs[chunk].popleft() if chunks[chunk].receives else None)[0]

    def backward(k):
        chunk = count - 1 - order[k]
        _gradient = gradients[chunk].popleft() if chunks[chunk].sends else None
        return rank.backward(chunk)

    def ring(leads):
        return [None] * (group - stages + 1 if leads else 1)

    def park(buffers, k, received):
        buffers[k % len(buffers)] = received
        if received:
            buffers[(k + 1) % len(buffers)] = None

    input_ring, gradient_ring = ring(is_first), ring(is_last)
    held = SimpleNamespace()
    if not is_first:
        inputs[0].append(tensor())
    for k in range(warm_up):
        if prefetches and not is_first:
            receive_input(k)
        forward(k)
        if not prefetches:
            held.input = receive_input(k)
        elif is_first:
            park(input_ring, k, receive_input(k))
    if not is_last:
        gradients[-1].append(tensor())
        held.gradient = gradients[-1][0] if not overlaps and warm_up < total else None

    for k in range(total - warm_up):
        output = forward(k + warm_up)
        if overlaps:
            park(input_ring, k + warm_up, receive_input(k + warm_up))
        held.input_gradient = backward(k)
        del output
        if overlaps:
            held.being_sent = held.input_gradient
            park(gradient_ring, k, receive_gradient(k))
        else:
            held.input, held.gradient = receive_input(k + warm_up), receive_gradient(k)

    for k in range(total - warm_up, total):
        if prefetches and not is_last:
            receive_gradient(k)
        held.input_gradient = backward(k)
        if not prefetches:
            held.gradient = receive_gradient(k)
        else:
            held.being_sent = held.input_gradient
            if is_last:
                park(gradient_ring, k, receive_gradient(k))
    return rank.result()
