"""What the tape saves for frozen and for trainable weights."""

from memtwin.megatron.twin.module import vector
from memtwin.tape.autograd import Tape
from memtwin.tape.folding import FoldingTape, in_turn

SIZE = 1024
TRAINED, FROZEN = vector(1), vector(1)._replace(requires_grad=False)


def linear(tape, weight, x):
    return tape.op(SIZE, x, weights=(weight,), saves_for_weights=(x,))


def activation(tape, x):
    return tape.op(SIZE, x, saves=(x,))


def test_only_a_trainable_layer_saves_its_input():
    for weight, tensors in ((TRAINED, 2), (FROZEN, 1)):
        tape = Tape()
        _output = linear(tape, weight, tape.new(SIZE))
        assert sum(tape.log) == tensors * SIZE


def test_nothing_is_saved_before_the_first_trainable_weight():
    tape = Tape()
    x = activation(tape, linear(tape, FROZEN, tape.op(SIZE, weights=(FROZEN,))))
    assert (sum(tape.log), tape.nodes) == (SIZE, [])
    x = activation(tape, linear(tape, TRAINED, x))
    assert sum(tape.log) == 3 * SIZE


def test_folding_follows_where_gradients_begin():
    def block(tape, _, x, __):
        return linear(tape, TRAINED, activation(tape, x))

    levels = []
    for tape in (Tape(), FoldingTape({})):
        _output = in_turn(
            lambda run, *inputs: run(*inputs), 1, [block] * 5, tape, 0, tape.op(SIZE, weights=(FROZEN,)), None
        )
        levels.append(sum(tape.log))
    assert levels == [10 * SIZE] * 2
