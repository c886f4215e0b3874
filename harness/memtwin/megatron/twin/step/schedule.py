"""Where a pipeline schedule peaks, worked out from each chunk's spans without running the schedule.

Besides the micro-batches in flight, Megatron's schedules hold tensors that cross between stages: those received
ahead of their use, and finished ones that a variable still refers to. Each is as large as the hidden states.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import NamedTuple

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.step.paired import Cut, paired
from memtwin.tape.autograd import Path, Span, rounded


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
    kept_by_graph: int = 0
    """Bytes that the backward pass leaves until the chunk's next forward pass."""
    cached: int = 0
    """Bytes that the chunk's modules keep for good."""
    has_own_gradient: bool = True
    """The input's gradient is allocated for it. Where a CUDA graph makes it, it is that graph's buffer."""
    input_kept_by_graph: int = 0
    """The part of `kept_by_graph` that is the chunk's input, which an idle chunk keeps anyway."""
    cuts: tuple[Cut, Cut] | None = None
    """Under expert-parallel overlap: the forward pass and the backward pass, node by node."""


class Peak(NamedTuple):
    bytes: int
    phase: str
    place: Path
    in_flight: float = 0
    """The micro-batches whose forward pass has begun and whose backward pass has not ended."""


class FirstUse(NamedTuple):
    """Step 1 lacks the workspaces that backward passes have yet to allocate. Chunks count from the last."""

    absent: Sequence[int]
    """Their bytes, once so many chunks have been through a backward pass."""
    backward: Sequence[int]
    """The peak of each chunk's first backward pass, which allocates its own as it goes."""
    forward: int
    """The peak of the last chunk's first forward pass, less the workspaces that exist at its end."""


_NOTHING: tuple[int, str, Path] = 0, "forward", ()


def last_inputs(model: Model, runs: Sequence[tuple[Passes, int]]) -> int:
    """What outlasts a step: each chunk keeps its last input, and that keeps its gradient."""
    return rounded(model.hidden) * sum((1 + each.has_own_gradient) * each.receives * number for each, number in runs)


class OneForwardOneBackward:
    """Without interleaving. A single stage is the case with nothing to receive or send."""

    def __init__(self, model: Model, stage: int, micro_batches: int, passes: Passes) -> None:
        size, self.passes = rounded(model.hidden), passes
        self.in_flight = min(model.parallel.pipeline - stage, micro_batches)
        self.finished = finished = micro_batches - self.in_flight
        self.inputs, outputs = size * passes.receives, size * passes.sends
        level = (self.in_flight - 1) * passes.in_flight + finished * passes.left_over
        # A backward pass leaves its two gradients behind, and through the next forward pass its graph holds its input.
        stale = self.inputs if finished and not passes.left_over else 0
        stale_gradient = stale if passes.has_own_gradient else 0
        self.forward = level + self.inputs + stale + stale_gradient + (outputs if finished else 0)
        self.backward = level + passes.in_flight + outputs + stale_gradient
        """The levels at which the last forward pass starts, and the backward pass after it."""

    def peak(self) -> Peak:
        forward, backward = self.passes.forward, self.passes.backward
        peaks = [(self.forward + forward.peak, "forward", forward.place)]
        peaks.append((self.backward + backward.peak, "backward", backward.place))
        if self.in_flight > 1:
            peaks.append((self._cooling_down(), "backward", backward.place))
        return Peak(*max(peaks), self.in_flight)

    def _cooling_down(self) -> int:
        """The peak of the first backward pass that follows another."""
        passes = self.passes
        newly_left = passes.left_over or (0 if self.finished else self.inputs)
        return self.backward - passes.in_flight + newly_left + passes.backward.peak

    def peaks_late(self) -> bool:
        """Whether step 1 has allocated all its workspaces by the time of the peak."""
        return self.finished > 0

    def first_peak(self, first: FirstUse) -> int:
        forward = self.passes.forward.peak if self.in_flight > 1 else first.forward
        early = max(self.forward + forward, self.backward + first.backward[0]) - first.absent[0]
        return max(early, self._cooling_down()) if self.in_flight > 1 else early


class Paired:
    """Expert-parallel overlap without a pipeline: each backward pass but the last runs beside the next forward pass."""

    def __init__(self, micro_batches: int, passes: Passes) -> None:
        assert passes.cuts
        self.micro_batches, self.passes, self.together = micro_batches, passes, paired(*passes.cuts)

    def peak(self) -> Peak:
        passes, (rise, phase, place) = self.passes, self.together
        alone = Peak(passes.in_flight + passes.backward.peak, "backward", passes.backward.place, 1)
        return max(Peak(passes.in_flight + rise, phase, place, 2), alone)

    def peaks_late(self) -> bool:
        return self.micro_batches > 2

    def first_peak(self, first: FirstUse) -> int:
        return self.passes.in_flight + max(first.backward[0] - first.absent[0], self.passes.backward.peak)


class Order(dict[int, tuple[int, int, int, int]]):
    """Where a direction stands after so many passes, which is the same on every stage.

    That is: the micro-batches through every chunk, the group's size, the chunks that it is through, and the rest.
    """

    def __init__(self, model: Model, micro_batches: int) -> None:
        self.micro_batches, self.chunks = micro_batches, model.parallel.virtual
        self.group = model.settings.microbatch_group_size_per_vp_stage or model.parallel.pipeline

    def __missing__(self, passes: int) -> tuple[int, int, int, int]:
        if passes >= self.micro_batches * self.chunks:
            return self.setdefault(passes, (self.micro_batches, self.group, 0, 0))
        groups, rest = divmod(passes, self.group * self.chunks)
        size = min(self.group, self.micro_batches - groups * self.group)
        return self.setdefault(passes, (groups * self.group, size, *divmod(rest, size)))


class Interleaved:
    """Micro-batches go through the chunks in groups: forward from the first chunk, backward from the last.

    At moment `k` the stage runs forward pass number `k + warm_up`, then backward pass number `k`.
    """

    def __init__(
        self, model: Model, stage: int, order: Order, runs: Sequence[tuple[Passes, int]], defers: bool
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
        self.keeps_graphs = any(passes.kept_by_graph for passes, _ in runs)
        self.held_before = list(accumulate(held, initial=0))
        self.edges = list(accumulate(number for _, number in runs))[:-1]
        self.order, self.micro_batches, self.group = order, order.micro_batches, order.group
        self.period, self.total = self.group * self.count, self.micro_batches * self.count
        # Under expert-parallel overlap one more keeps the two passes of a moment independent of each other.
        ahead = 2 * (self.stages - stage - 1) + self.period - self.group + bool(runs[0][0].cuts)
        self.warm_up = min(ahead, self.total)
        self.with_gradient = 1 + all(passes.has_own_gradient for passes, _ in runs)
        self.has_ring = self.is_last and self.overlaps and self.group > self.stages
        # The inputs of deferred micro-batches, the pinned one among them, are counted with what those leave over.
        self.pinned = None if defers else self._pinned()

    def _through(self, passes: int, turn: int) -> int:
        """How many of the first `passes` were in the chunk whose turn is `turn`."""
        done, size, turns, rest = self.order[max(passes, 0)]
        return done + (size if turn < turns else rest if turn == turns else 0)

    def _waiting(self, received_after: int, started: int, forward: bool) -> int:
        """Tensors received and not yet used, in one direction. The stage that leads it gets them a lap early."""
        if not (self.is_first if forward else self.is_last):
            stop = received_after + 1 if received_after < self.total else self.total
            if not self.carries_depths:
                return stop - started
            turns = [self.order[passes][2] for passes in range(started, stop)]
            return sum(self.chunks[turn].receives if forward else self.chunks[-1 - turn].sends for turn in turns)
        sent = max(received_after - self.stages + 1, 0)
        return sent - self._through(sent, self.count - 1) - started + self._through(started, 0)

    def _pinned(self) -> tuple[int, int, int] | None:
        """With overlap, a variable keeps the last input of the warm-up for the whole step.

        Gives that micro-batch's backward pass, its chunk, and the micro-batches of that chunk up to it.
        """
        if not self.overlaps or self.prefetches or self.warm_up == self.total:
            return None
        done, size, chunk, rest = self.order[self.warm_up - self.stages * self.is_first]
        chunk += self.is_first
        if chunk == self.count:
            return None
        return done * self.count + (self.count - 1 - chunk) * size + rest, chunk, done + rest + 1

    def _level(self, started: int, finished: int) -> int:
        """The micro-batches in flight, and the finished inputs and input gradients still referred to."""
        ahead, forward_size, forward_turns, forward_rest = self.order[started]
        behind, backward_size, backward_turns, backward_rest = self.order[finished]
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
        stale = self.with_gradient * max(
            count - bool(chunks[-1].left_over and finished) - max(idle_from, self.is_first), 0
        )
        stale += 2 * (chunks[-1].receives - 1) * (idle_from < count and not chunks[-1].left_over)
        pinned_last = False
        if self.pinned and self.pinned[0] < finished:
            passes, chunk, number = self.pinned
            stale += (
                self.with_gradient * chunks[chunk].receives * (chunk < idle_from or number != behind + backward_size)
            )
            pinned_last = passes == finished - 1
        if finished and not pinned_last and self.with_gradient > 1:
            latest = current if backward_rest else (current + 1) % count
            stale += chunks[latest].receives * (latest < idle_from and not chunks[latest].left_over)
        # The last send of the steady phase is not waited for until the step ends.
        if (
            self.overlaps
            and not self.prefetches
            and 0 < (steady := self.total - self.warm_up) < finished
            and self.with_gradient > 1
        ):
            stale += self._only_sent(steady - 1, idle_from, behind + backward_size)
        return level + stale * self.size

    def _only_sent(self, passes: int, idle_from: int, group_end: int) -> int:
        """The input gradient of backward pass number `passes`, if nothing but its send holds it."""
        done, _, turn, rest = self.order[passes]
        chunk = self.count - 1 - turn
        is_kept = (chunk >= idle_from and done + rest + 1 == group_end) or (self.pinned or (-1,))[0] == passes
        return 0 if self.chunks[chunk].left_over or is_kept else self.chunks[chunk].receives

    def _parked(self, moment: int) -> int:
        """Gradients that have been used, and that the last stage's ring of receive buffers still refers to."""

        def used_by(received_after: int) -> float:
            sent = received_after - self.stages + 1
            if sent < 0 or received_after + 1 >= self.total or self.order[sent][2] == self.count - 1:
                return inf
            return sent + self.order[sent][1]

        latest = (moment if self.prefetches else min(moment, self.total - self.warm_up)) - 1
        # An arrival clears the buffer after its own.
        oldest = latest - (self.group - self.stages) + (used_by(latest) < inf)
        return sum(used_by(passes) < moment for passes in range(oldest, latest + 1))

    def _received_meanwhile(self, moment: int) -> int:
        """Tensors that arrive during a moment whose two passes run together."""
        forward = moment + self.warm_up
        inputs = self._waiting(forward + 1, forward + 1, True) - self._waiting(forward, forward + 1, True)
        gradients = self._waiting(moment + 1, moment, False) - self._waiting(moment, moment, False)
        return inputs + gradients if self.overlaps else 0

    def _kept_by_graphs(self, started: int, finished: int, running: int) -> int:
        """What the chunks other than `running` hold because their latest pass was backward."""

        def latest(passes: int, turn: int) -> float:
            done, size, turns, rest = self.order[passes]
            if turn < turns or (turn == turns and rest):
                return min(done * self.count + (turn + 1) * size, passes) - 1
            return done * self.count - 1 - (self.count - 1 - turn) * self.group if done else -inf

        def is_idle(chunk: int) -> bool:
            return self._through(started, chunk) == self._through(finished, self.count - 1 - chunk)

        return sum(
            passes.kept_by_graph - (passes.input_kept_by_graph if is_idle(chunk) else 0)
            for chunk, passes in enumerate(self.chunks)
            if chunk != running and latest(finished, self.count - 1 - chunk) >= latest(started, chunk) - self.warm_up
        )

    def at(self, moment: int, first: FirstUse | None = None) -> tuple[int, str, Path]:
        """The higher of this moment's two passes. With `first` it is a moment of step 1, within the first group."""
        forward, sends, highest = moment + self.warm_up, 0, _NOTHING
        started, finished = forward + 1 if forward < self.total else self.total, moment if moment > 0 else 0
        steady, held = moment >= 0 and forward < self.total, self._level(started, finished)
        gradients = self._waiting(moment, moment, forward=False) if moment >= 0 else 0
        if self.has_ring and moment > 0:
            gradients += self._parked(moment)
        _, _, turn, rest = self.order[finished]
        if first:
            held -= first.absent[turn + (rest > 0)]
        if forward < self.total:
            chunk = self.order[forward][2]
            passes, waiting = self.chunks[chunk], gradients + self._waiting(forward, started, forward=True)
            if self.prefetches and not steady and not self.is_first:
                waiting += started < self.total
            level = held + (waiting + passes.receives) * self.size - passes.in_flight
            level += self.keeps_graphs and self._kept_by_graphs(forward, finished, chunk)
            if steady and passes.cuts and (beside := self.chunks[self.count - 1 - turn].cuts):
                rise, phase, place = paired(passes.cuts[0], beside[1], self._received_meanwhile(moment) * self.size)
                return level + rise, phase, place
            highest, sends = (level + passes.forward.peak, "forward", passes.forward.place), passes.sends
        if moment >= 0:
            chunk = self.count - 1 - turn
            # The output of this moment's forward pass is released only after its backward pass.
            passes, waiting = self.chunks[chunk], sends + gradients
            if steady:
                waiting += self._waiting(forward + self.overlaps, started, forward=True)
            elif self.prefetches and not self.is_last:
                waiting += moment + 1 < self.total
            level = held + waiting * self.size + (first.backward[turn] if first and not rest else passes.backward.peak)
            level += self.keeps_graphs and self._kept_by_graphs(started, moment, chunk)
            if level > highest[0]:
                return level, "backward", passes.backward.place
        return highest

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

    @cached_property
    def _peaks(self) -> dict[int, tuple[int, str, Path]]:
        return {moment: self.at(moment) for moment in self.candidates()}

    def peak(self) -> Peak:
        moment = max(self._peaks, key=lambda moment: self._peaks[moment][0])
        in_flight = min(moment + self.warm_up + 1, self.total) - max(moment, 0)
        return Peak(*self._peaks[moment], round(in_flight / self.count, 2))

    def peaks_late(self) -> bool:
        """Whether step 1 has allocated all its workspaces by the time of the peak."""
        highest, all_begun = self.peak().bytes, self.period - self.group
        return any(moment > all_begun and peak[0] == highest for moment, peak in self._peaks.items())

    def first_peak(self, first: FirstUse) -> int:
        early = [self.at(moment, first)[0] for moment in range(-self.warm_up, self.period)]
        return max(early + [peak[0] for moment, peak in self._peaks.items() if moment >= self.period])
