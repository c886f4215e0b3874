"""Where a pipeline schedule peaks, worked out from each chunk's spans without running the schedule.

Besides the micro-batches in flight, Megatron's schedules hold tensors that cross between stages: those received
ahead of their use, and finished ones that a variable still refers to. Each is as large as the hidden states.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from memtwin.twin.model import Model
from memtwin.twin.tape import Path, Span, rounded


class Passes(NamedTuple):
    """One micro-batch through one chunk."""

    forward: Span
    """It starts with the input received."""
    backward: Span
    """It starts with the output released and its gradient received."""
    in_flight: int
    """Bytes held between the two, the input included."""
    left_over: int
    """Bytes held from the end of the backward pass to the end of the step."""
    receives: int
    sends: int
    """Sets of hidden states: none at the model's ends, and more than one behind MTP layers."""
    remembered: int = 0
    """Bytes that the chunk's modules keep from their latest forward pass."""
    also_saved: int = 0
    """The part of those that is in `in_flight` too."""
    stranded: int = 0
    """Bytes that the backward pass leaves until the chunk's next forward pass."""


class Peak(NamedTuple):
    bytes: int
    phase: str
    place: Path


def one_forward_one_backward(model: Model, stage: int, micro_batches: int, passes: Passes) -> Peak:
    """Without interleaving. A single stage is the case with nothing to receive or send."""
    size = rounded(model.hidden)
    in_flight = min(model.parallel.pipeline - stage, micro_batches)
    finished = micro_batches - in_flight
    inputs, outputs = size * passes.receives, size * passes.sends
    level = (in_flight - 1) * passes.in_flight + finished * passes.left_over
    # A backward pass leaves its two gradients behind, and through the next forward pass its graph holds its input.
    stale = inputs * (finished > 0 and not passes.left_over)
    forward = level + inputs + outputs * (finished > 0) + 2 * stale + passes.forward.peak
    backward = level + passes.in_flight + outputs + stale + passes.backward.peak
    return max(Peak(forward, "forward", passes.forward.place), Peak(backward, "backward", passes.backward.place))


class Interleaved:
    """Micro-batches go through the chunks in groups: forward from the first chunk, backward from the last.

    At moment `k` the stage runs forward pass number `k + warm_up`, then backward pass number `k`.
    """

    def __init__(
        self, model: Model, stage: int, micro_batches: int, runs: Sequence[tuple[Passes, int]], defers: bool
    ) -> None:
        settings, self.stages = model.settings, model.parallel.pipeline
        self.size, self.overlaps = rounded(model.hidden), settings.overlap_p2p_comm
        self.prefetches = self.overlaps and settings.overlap_p2p_comm_warmup_flush
        self.is_first, self.is_last = stage == 0, stage == self.stages - 1
        self.chunks: list[Passes] = []
        held: list[int] = []
        for passes, number in runs:
            self.chunks += [passes] * number
            held += [passes.in_flight] * number
        self.count = len(self.chunks)
        self.carries_depths = max(runs[-1][0].receives, runs[-1][0].sends) > 1
        self.strands = any(passes.stranded for passes, _ in runs)
        self.held_before = list(accumulate(held, initial=0))
        self.edges = list(accumulate(number for _, number in runs))[:-1]
        self.micro_batches, self.group = micro_batches, settings.microbatch_group_size_per_vp_stage or self.stages
        self.period, self.total = self.group * self.count, micro_batches * self.count
        self.warm_up = min(2 * (self.stages - stage - 1) + self.period - self.group, self.total)
        # The inputs of deferred micro-batches, the pinned one among them, are counted with what those leave over.
        self.pinned = None if defers else self._pinned()

    def _position(self, passes: int) -> tuple[int, int, int, int]:
        """After so many passes: micro-batches through every chunk, the group's size, chunks it is through, the rest."""
        groups, rest = divmod(passes, self.period)
        done = groups * self.group
        size = min(self.group, self.micro_batches - done)
        if passes >= self.total:
            return self.micro_batches, self.group, 0, 0
        return done, size, rest // size, rest % size

    def _through(self, passes: int, turn: int) -> int:
        """How many of the first `passes` were in the chunk whose turn is `turn`."""
        done, size, turns, rest = self._position(max(passes, 0))
        return done + (size if turn < turns else rest if turn == turns else 0)

    def _waiting(self, received_after: int, started: int, forward: bool) -> int:
        """Tensors received and not yet used, in one direction. The stage that leads it gets them a lap early."""

        def sizes(turn: int) -> int:
            return self.chunks[turn].receives if forward else self.chunks[-1 - turn].sends

        if not (self.is_first if forward else self.is_last):
            coming = range(started, min(received_after + 1, self.total))
            return sum(sizes(self._position(each)[2]) for each in coming) if self.carries_depths else len(coming)
        sent = max(received_after - self.stages + 1, 0)
        return sent - self._through(sent, self.count - 1) - started + self._through(started, 0)

    def _pinned(self) -> tuple[int, int, int] | None:
        """With overlap, a variable keeps the last input of the warm-up for the whole step.

        Gives that micro-batch's backward pass, its chunk, and the micro-batches of that chunk up to it.
        """
        if not self.overlaps or self.prefetches or self.warm_up == self.total:
            return None
        done, size, chunk, rest = self._position(self.warm_up - self.stages * self.is_first)
        chunk += self.is_first
        if chunk == self.count:
            return None
        return done * self.count + (self.count - 1 - chunk) * size + rest, chunk, done + rest + 1

    def _level(self, started: int, finished: int) -> int:
        """The micro-batches in flight, and the finished inputs and input gradients still referred to."""
        ahead, forward_size, forward_turns, forward_rest = self._position(started)
        behind, backward_size, backward_turns, backward_rest = self._position(finished)
        before, count, chunks = self.held_before, self.count, self.chunks
        current = count - 1 - backward_turns
        level = (ahead - behind) * before[-1] + forward_size * before[forward_turns]
        level += forward_rest * chunks[forward_turns].in_flight - backward_rest * chunks[current].in_flight
        level -= backward_size * (before[-1] - before[current + 1])
        level += chunks[-1].left_over * (behind + (backward_size if backward_turns else backward_rest))

        # A chunk keeps its latest input, which has a gradient by the time the chunk has nothing in flight.
        untouched = forward_turns + (forward_rest > 0)
        if ahead == behind:
            idle_from = current + 1 if finished else untouched
        else:
            idle_from = max(untouched, current + 1) if ahead == behind + backward_size else count
        stale = 2 * max(count - bool(chunks[-1].left_over and finished) - max(idle_from, self.is_first), 0)
        stale += 2 * (chunks[-1].receives - 1) * (idle_from < count and not chunks[-1].left_over)
        pinned_last = False
        if self.pinned and self.pinned[0] < finished:
            passes, chunk, number = self.pinned
            stale += 2 * (chunk < idle_from or number != behind + backward_size)
            pinned_last = passes == finished - 1
        if finished and not pinned_last:
            latest = current if backward_rest else (current + 1) % count
            stale += chunks[latest].receives * (latest < idle_from and not chunks[latest].left_over)
        # The last send of the steady phase is not waited for until the step ends.
        if self.overlaps and not self.prefetches and 0 < (steady := self.total - self.warm_up) < finished:
            stale += self._is_only_sent(steady - 1, idle_from, behind + backward_size)
        return level + stale * self.size

    def _is_only_sent(self, passes: int, idle_from: int, group_end: int) -> bool:
        """Whether nothing but its send holds the input gradient of backward pass number `passes`."""
        done, _, turn, rest = self._position(passes)
        chunk = self.count - 1 - turn
        is_kept = (chunk >= idle_from and done + rest + 1 == group_end) or (self.pinned or (-1,))[0] == passes
        return self.chunks[chunk].receives > 0 and not self.chunks[chunk].left_over and not is_kept

    def _stranded(self, started: int, finished: int, running: int) -> int:
        """What the chunks other than `running` hold because their latest pass was backward."""

        def latest(passes: int, turn: int) -> float:
            done, size, turns, rest = self._position(passes)
            if turn < turns or (turn == turns and rest):
                return min(done * self.count + (turn + 1) * size, passes) - 1
            return done * self.count - 1 - (self.count - 1 - turn) * self.group if done else -inf

        return sum(
            passes.stranded
            for chunk, passes in enumerate(self.chunks)
            if chunk != running and latest(finished, self.count - 1 - chunk) >= latest(started, chunk) - self.warm_up
        )

    def at(self, moment: int) -> Iterator[Peak]:
        forward, sends = moment + self.warm_up, 0
        steady = moment >= 0 and forward < self.total
        if forward < self.total:
            passes, finished = self.chunks[self._position(forward)[2]], max(moment, 0)
            waiting = self._waiting(forward, forward + 1, forward=True)
            if steady:
                waiting += self._waiting(finished, finished, forward=False)
            elif self.prefetches and not self.is_first:
                waiting += forward + 1 < self.total
            level = self._level(forward + 1, finished) + (waiting + passes.receives) * self.size - passes.in_flight
            level += self.strands and self._stranded(forward, finished, self._position(forward)[2])
            yield Peak(level + passes.forward.peak, "forward", passes.forward.place)
            sends = passes.sends
        if moment >= 0:
            passes, started = self.chunks[-1 - self._position(moment)[2]], min(forward + 1, self.total)
            # The output of this moment's forward pass is released only after its backward pass.
            waiting = sends + self._waiting(moment, moment, forward=False)
            if steady:
                waiting += self._waiting(forward + self.overlaps, started, forward=True)
            elif self.prefetches and not self.is_last:
                waiting += moment + 1 < self.total
            level = self._level(started, moment) + waiting * self.size
            level += self.strands and self._stranded(started, moment, self.count - 1 - self._position(moment)[2])
            yield Peak(level + passes.backward.peak, "backward", passes.backward.place)

    def candidates(self) -> set[int]:
        """The moments that can hold the peak: between them the level changes steadily, or repeats a period later."""
        regular_end = self.micro_batches // self.group * self.period - self.warm_up
        low, high = regular_end - self.period - 1, self.total
        if low >= 0 and not self.micro_batches % self.group:
            high = regular_end
        low = max(low, -self.warm_up) if low >= 0 else -self.warm_up
        # Chunks fall idle until the two directions cross in the middle, and then wake again.
        edges = [*self.edges, self.count // 2]
        forward_turns = {turn for edge in edges for turn in (edge - 1, edge)}
        backward_turns = {self.count - 1 - turn for turn in forward_turns}
        steady = self.total - self.warm_up
        moments = {low, low + 1, high - 2, high - 1, -1, 0, 1, steady - 2, steady - 1, steady, steady + 1}
        if self.pinned:
            moments.add(self.pinned[0] + 1)
        for done in range(max(low, 0) // self.period * self.group, self.micro_batches, self.group):
            size = min(self.group, self.micro_batches - done)
            for turns, shift in ((forward_turns, self.warm_up), (backward_turns, 0)):
                for turn in turns:
                    first = done * self.count + turn * size - shift
                    moments.update((first, first + size - 1))
                    if size > self.stages and (self.is_first or self.is_last):
                        moments.update((first + self.stages - 2, first + self.stages - 1))
        return {moment for moment in moments if low <= moment < high}

    def peak(self) -> Peak:
        return max(peak for moment in self.candidates() for peak in self.at(moment))
