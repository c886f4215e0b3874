"""Plays the interleaved schedule pass by pass, with an object for every tensor that Megatron refers to."""

from collections import deque
from types import SimpleNamespace

from memtwin.tape.autograd import Tape


def simulate(chunks, size, stage, stages, micro_batches, group, overlaps, prefetches):
    """The highest level of any pass. `chunks` has each chunk's `Passes`, and `size` is that of the hidden states."""
    tape, peaks, count = Tape(), [], len(chunks)
    order = [
        chunk
        for start in range(0, micro_batches, group)
        for chunk in range(count)
        for _ in range(min(group, micro_batches - start))
    ]
    total = len(order)
    warm_up = min(2 * (stages - stage - 1) + (count - 1) * group, total)
    is_first, is_last = stage == 0, stage == stages - 1
    inputs, gradients, in_flight = ([deque() for _ in chunks] for _ in range(3))

    def tensor(grad=None):
        return SimpleNamespace(storage=tape.storage(size), grad=grad)

    # Each chunk still has its last input of the step before.
    latest_input = [tensor(tensor()) if passes.receives else None for passes in chunks]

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
        passes = chunks[chunk]
        latest_input[chunk] = received = inputs[chunk].popleft() if passes.receives else None
        peaks.append(sum(tape.log) + passes.forward.peak)
        in_flight[chunk].append((received, tape.storage(passes.in_flight - size * passes.receives)))
        return tensor() if passes.sends else None

    def backward(k):
        chunk = count - 1 - order[k]
        _gradient = gradients[chunk].popleft() if chunks[chunk].sends else None
        peaks.append(sum(tape.log) + chunks[chunk].backward.peak)
        received, _ = in_flight[chunk].popleft()
        if received:
            received.grad = tensor()
        return received and received.grad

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
    return max(peaks)
