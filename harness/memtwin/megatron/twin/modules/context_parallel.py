"""TE's three ways to attend over a sequence that is split between ranks.

Each rank holds two pieces of the sequence, one from either end, so that causal work is even.
"""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules import attention_kernel as kernel
from memtwin.tape.autograd import Storage, Tape, Tensor


def attention(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor, cp_comm_type: str) -> Tensor:
    method = {"a2a": _all_to_all, "all_gather": _all_gather, "allgather": _all_gather}.get(cp_comm_type, _ring)
    return method(tape, model, query, key, value)


def _ring_calls(model: Model) -> list[kernel.Call]:
    """Its own keys first; then half the keys of each earlier rank, and half the queries for each later rank."""
    whole, half, rank = model.length, model.length // 2, model.context_rank
    lengths = [(whole, whole)] + [(whole, half)] * rank + [(half, whole)] * (model.parallel.context - rank - 1)
    return [kernel.Call(*pair, model.heads, model.groups) for pair in lengths]


def _halves(tape: Tape, model: Model, call: kernel.Call, query_size: int, pair_size: int) -> list[Storage | None]:
    """Of packed sequences, half of the keys and values, or of the queries, is a copy."""
    copies = model.settings.packs_sequences
    halved = (call.keys, pair_size), (call.queries, query_size)
    return [tape.storage(size // 2) if copies and length < model.length else None for length, size in halved]


def _ring(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    calls, query_size, pair_size = _ring_calls(model), query.size, key.size + value.size
    sizes = query_size, pair_size
    row_floats = 4 * model.tokens * model.heads
    merges = model.rules.ring_merges_as_it_goes
    slots = 2 if merges else len(calls)
    pairs = {0: tape.storage(pair_size)}
    inputs: dict[tuple[str, int], Storage | None] = {}
    partial, random_states, output = {}, [], None
    for step, call in enumerate(calls):
        if step + 1 < len(calls):
            pairs[(step + 1) % slots] = tape.storage(pair_size)
        inputs["pair", step % 2], inputs["half of the pair", 0] = pairs[step % slots], None
        inputs["half of the pair", 0], inputs["half of the query", step % 2] = _halves(tape, model, call, *sizes)
        result, (log_sums, random_state) = kernel.forward(tape, model, call)
        partial[step % slots] = result, log_sums
        random_states.append(random_state)
        if step == 1:
            merged_log_sums = tape.storage(row_floats)
            output = tape.storage(model.context) if merges else None
    context = Tensor(output or tape.storage(model.context), model.context)

    def backward(*_: list[Any]) -> Sequence[Any]:
        _second_half = tape.storage(row_floats // 2 if model.context_rank < len(calls) - 1 else 0)
        query_grad = tape.storage(query_size)
        # Each buffer carries the keys and values with their gradients, and the last one received is the result.
        _sent, received = tape.storage(2 * pair_size), tape.storage(2 * pair_size)
        kernel.backward(tape, model, calls[0])
        return query_grad, received, received

    saves = (query, pairs[(len(calls) - 1) % slots], context.storage, merged_log_sums, random_states)
    tape.record((context,), (query, key, value), saves, backward)
    return context


def _swap(tape: Tape, *sizes: int, to_heads: bool) -> list[Storage]:
    """All-to-all between a split by sequence and a split by heads. Up to three tensors go through it in a pipeline."""
    sent, received = [], []
    for step in range(len(sizes) + 2):
        if 0 < step <= len(sizes):
            received.append(tape.storage(sizes[step - 1]))
        if step < len(sizes) and not to_heads:
            sent.append(tape.storage(sizes[step]))
        if step > 1:
            received[step - 2] = tape.storage(sizes[step - 2])
        if step < len(sizes) and to_heads:
            sent.append(tape.storage(sizes[step]))
    return received


def _all_to_all(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    ranks, sizes = model.parallel.context, (query.size, key.size, value.size)
    call = kernel.Call(model.length * ranks, model.length * ranks, model.heads // ranks, model.groups // ranks)

    def backward(*_: list[Any]) -> Sequence[Any]:
        _grad = _swap(tape, model.context, to_heads=True)
        _by_heads = kernel.backward(tape, model, call)
        return _swap(tape, *sizes, to_heads=False)

    saves = _swap(tape, *sizes, to_heads=True), kernel.forward(tape, model, call)
    context = Tensor(_swap(tape, model.context, to_heads=False)[0], model.context)
    tape.record((context,), (query, key, value), saves, backward)
    return context


def _all_gather(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    ranks, half, query_size, key_size = model.parallel.context, model.length // 2, query.size, key.size
    pair = key.size, value.size
    # Each of the two pieces sees the keys up to its own end.
    pieces_seen = (model.context_rank + 1, 2 * ranks - model.context_rank)
    window = int((model.settings.window_size or "-1").partition(",")[0])
    keys = [half * seen if window < 0 else min(half * seen, half + window) for seen in pieces_seen]
    calls = [kernel.Call(half, count, model.heads, model.groups) for count in keys]
    if model.settings.packs_sequences:
        # Both calls get the whole tensors, with offsets that say which part is theirs.
        calls = [kernel.Call(model.length, model.length * ranks, model.heads, model.groups)] * 2
    # flash-attn holds the batch first, so every cut along the sequence is a copy.
    copies = model.rules.attention_backend == "flash" and model.batch > 1

    def in_order() -> list[Storage]:
        gathered = [tape.storage(size * ranks) for size in pair]
        for index, size in enumerate(pair):
            gathered[index] = tape.storage(size * ranks)
        return gathered

    def cut(parts: dict[str, Storage], seen: int, *extra: str) -> None:
        if copies:
            parts["query"] = tape.storage(query_size // 2)
            for name in ("key", "value"):
                parts.pop(name, None)
            parts |= {name: tape.storage(key_size // model.length * seen) for name in ("key", "value")}
            for name in extra:
                parts[name] = tape.storage(query_size // 2)

    def backward(*_: list[Any]) -> Sequence[Any]:
        query_grad, summed = tape.storage(query_size), [tape.storage(size * ranks) for size in pair]
        _gathered, parts, grads = in_order(), {}, []  # type: ignore[var-annotated]
        for call, seen in zip(calls, keys, strict=True):
            cut(parts, seen, "output", "grad")
            grads.append(kernel.backward(tape, model, call))
        if copies:
            grads[0][1:] = [tape.storage(key_size // model.length * keys[0]) for _ in range(2)]
            _sequence_first = [tape.storage(key_size // model.length * keys[1]) for _ in range(2)]
        for times in (ranks, 1):
            for index, size in enumerate(pair):
                summed[index] = tape.storage(size * times)
        return query_grad, *summed

    saved_pair = [tape.storage(key_size) for _ in range(2)] if copies else (key, value)
    _gathered, parts = in_order(), dict[str, Storage]()
    context = tape.new(model.context)
    _spare = tape.storage(model.context if model.rules.gathered_attention_has_spare_output else 0)
    results = []
    for call, seen in zip(calls, keys, strict=True):
        cut(parts, seen)
        results.append(kernel.forward(tape, model, call))
    saves = (query, saved_pair, context.storage, [statistics for _, statistics in results])
    tape.record((context,), (query, key, value), saves, backward)
    return context
