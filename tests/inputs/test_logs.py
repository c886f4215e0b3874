"""Jobs from Megatron-LM's logs."""

import gzip
from contextlib import suppress
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import (
    ARGUMENTS,
    FLAGS,
    HEAD,
    LOG,
    SAVED_FORMS,
    VOCABULARY,
    cut_everywhere,
    dump,
    prefixed,
    report,
    step,
)

from memtwin import load_job
from memtwin.errors import InputError
from memtwin.megatron.readers import log
from memtwin.megatron.readers.source import read_pasted

EXPECTED = load_job(flags=FLAGS.split(), world_size=16, environ={})


def is_expected(job):
    return (job.settings, job.parallel, job.unmodelled) == (EXPECTED.settings, EXPECTED.parallel, ())


@pytest.mark.parametrize("form", [str, *SAVED_FORMS.values()], ids=["clean", *SAVED_FORMS])
def test_a_log_gives_flags_world_size_and_vocabulary(read, form):
    job = read(form(LOG))
    assert is_expected(job)
    assert job.warnings == ()


def test_wherever_srun_cuts_a_line_the_job_is_the_same(read):
    assert [at for at, text in cut_everywhere(dump() + VOCABULARY) if at % 3 == 0 and not is_expected(read(text))] == []


@pytest.mark.parametrize(
    "message",
    ["[W301 10:00:00 x.cpp:1] Warning: 7", "/usr/x.py:3: UserWarning", "2026-03-01 10:00:00 WARNING", "W0301 10:00 a"],
)
def test_a_message_glued_to_a_value_is_no_part_of_it(read, message):
    assert is_expected(read(dump(hidden_size=f"1024{message}", swiglu=f"True{message}") + VOCABULARY))


def test_a_warning_between_the_pieces_of_a_value(read):
    assert is_expected(read(prefixed(dump(global_batch_size="2\nWARNING: late\n56") + VOCABULARY, "0: ")))


@pytest.mark.parametrize("value", ["10243f2a9c:12:12 [0] NCCL INFO", "10\n24", ""])
def test_a_value_that_reads_two_ways_is_asked_for(read, value):
    text = dump(hidden_size=value) + VOCABULARY
    with pytest.raises(InputError, match=r"hidden_size in the argument dump .* Add --hidden-size\."):
        read(text)
    assert is_expected(read(text, "--hidden-size 1024"))


def test_a_log_that_is_cut_off_anywhere_is_never_misread(read):
    text = dump() + VOCABULARY
    for at in range(0, len(text) - 1, 7):
        with pytest.raises(InputError):
            read(text[:at])


def test_a_cut_off_dump_names_the_flags_that_complete_it(read):
    text = HEAD[: HEAD.index("  tensor_model_parallel_size")]
    with pytest.raises(
        InputError, match=r"cut off after swiglu. Add --tensor-model-parallel-size, --untie.*--world-size"
    ):
        read(text)
    rest = "--tensor-model-parallel-size 2 --untie-embeddings-and-output-weights --use-distributed-optimizer"
    job = read(text, rest + " --vocab-size 50257", world_size=16)
    assert (job.settings, job.unmodelled) == (EXPECTED.settings, ("the end of the dump",))
    assert "cut off" in job.warnings[0]


def test_a_log_without_a_dump_needs_all_flags(read):
    text = step(1) + report(0, 1, 1, 2, 4)
    with pytest.raises(InputError, match=r"has no argument dump.*--num-layers"):
        read(text)
    assert is_expected(read(text, FLAGS, world_size=16))


def test_a_missing_vocabulary_is_asked_for(read):
    with pytest.raises(InputError, match=r"no `padded vocab` line.*Add --vocab-size"):
        read(dump())
    assert is_expected(read(dump(), "--vocab-size 50257"))


def test_the_vocabulary_is_padded_anew_for_another_tensor_size(read):
    assert read(LOG, "--tensor-model-parallel-size 4").settings.padded_vocab_size == 50688
    assert read(dump(padded_vocab_size=51200)).settings.padded_vocab_size == 51200
    assert read(dump(padded_vocab_size=51200), "--vocab-size 1000").settings.padded_vocab_size == 1024


def test_the_token_that_null_tokenizer_adds_is_counted_once(read):
    text = dump(tokenizer_type="NullTokenizer", vocab_size=1023)
    text += " > padded vocab (size: 1024) with 0 dummy tokens (new size: 1024)\n"
    assert read(text, megatron_version="0.14").settings.padded_vocab_size == 1024


def test_the_last_whole_run_counts(read):
    job = read(dump(num_layers=24, encoder_num_layers=24) + VOCABULARY + step(1) + LOG + dump()[:900])
    assert is_expected(job)
    assert "holds 3 runs. This is run 2" in job.warnings[0]


def test_a_run_does_not_borrow_the_vocabulary_of_another(read):
    with pytest.raises(InputError, match="--vocab-size"):
        read(LOG + dump())


def test_options_override_the_log(read):
    job = read(LOG, "--seq-length 1024 --num-layers 4", world_size=8)
    assert (job.settings.seq_length, job.settings.num_layers, job.parallel.data) == (1024, 4, 2)


def test_another_architecture_is_refused(read):
    with pytest.raises(InputError, match="T5"):
        read(dump(decoder_num_layers=12) + VOCABULARY)


def test_a_hybrid_keeps_its_pattern(read):
    settings = read(dump(hybrid_override_pattern="M-M*", mamba_state_dim=64) + VOCABULARY).settings
    assert (settings.hybrid_layer_pattern, settings.mamba_state_dim) == ("M-M*", 64)


def test_too_many_runs_are_refused(read, monkeypatch):
    monkeypatch.setattr(log, "MAX_RUNS", 3)
    with pytest.raises(InputError, match="more than 3 runs"):
        read(HEAD * 4)


def test_a_run_that_ran_out_of_memory_says_so(read):
    error = "torch.OutOfMemoryError: CUDA out of memory. GPU 0 has a total capacity of 39.39 GiB of which 2 MiB is free"
    assert "ran out of memory on a GPU of 39.39 GiB" in read(f"{LOG}\n{error}\n").warnings[-1]


def test_a_gzip_file(read):
    assert is_expected(read(gzip.compress(LOG.encode())))
    with pytest.raises(InputError, match="gzip file that is cut off"):
        read(gzip.compress(LOG.encode())[:-99])


def mangled(text, random, prefix):
    """As srun gives it: cut at any places, with lines of other nodes and of the node's other ranks between."""
    others = ["1: 77", "1: [default0]:  swiglu .... False", "0: W0301 10:00:00 torch/run.py:7] 2 things", "0: done"]
    others += ["0: [default3]:8", "0: [default3]:  warn(", "0: [default3]:", "0: [default3]:node:7:7 [3] NCCL INFO"]
    for line in prefixed(text, prefix).splitlines():
        cuts = sorted(random.sample(range(1, len(line)), random.choices((0, 1, 2, 3), (30, 6, 2, 1))[0]))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            yield f"0: {line[start:end]}\n"
            yield from (f"{other}\n" for other in others if random.random() < 0.02)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True), st.sampled_from(["", "[default0]:"]))
def test_a_log_that_is_cut_and_interleaved_gives_the_same_job_or_is_refused(random, prefix):
    with suppress(InputError):
        job = load_job(read_pasted("".join(mangled(HEAD, random, prefix))))
        assert (job.settings, job.parallel) == (EXPECTED.settings, EXPECTED.parallel)


def test_most_such_logs_are_read():
    texts = ["".join(mangled(HEAD, Random(seed), "[default0]:")) for seed in range(40)]
    descriptions = []
    for text in texts:
        with suppress(InputError):
            descriptions.append(load_job(read_pasted(text)))
    assert sum(map(is_expected, descriptions)) >= 30


def test_a_forks_argument_counts_unless_it_is_off_or_harmless(read):
    job = read(dump(mixer_kind="wide", use_kernel=False, wandb_group="a") + VOCABULARY)
    assert job.unmodelled == ("mixer_kind",)
    assert job.places["mixer_kind"].endswith(f"line {len(ARGUMENTS) + 2}")
    assert is_expected(read(dump(mixer_kind="wide") + VOCABULARY, "--mixer-kind false"))


@pytest.mark.parametrize("flags", ["", "--tensor-model-parallel-size 4"])
def test_the_count_of_parameters_is_held_against_the_job_as_it_ran(read, flags):
    assert read(LOG, flags).unmodelled == ()
    (doubt,) = read(LOG.replace("59651072", "79651072"), flags).unmodelled
    assert "79,651,072, not 59,651,072" in doubt


@pytest.mark.parametrize(
    ("arguments", "name"),
    [({"zero_stage": 1, "num_experts": [1]}, "Megatron-DeepSpeed"), ({"language_model_type": "x"}, "vision-language")],
)
def test_other_programs_are_named(read, arguments, name):
    with pytest.raises(InputError, match=name):
        read(dump(**arguments) + VOCABULARY)
    assert is_expected(read(dump(img_h=224, zero_stage=0) + VOCABULARY))


def test_the_oldest_version_that_fits(read):
    old = read(dump(standalone_embedding_stage=False) + VOCABULARY)
    assert (old.megatron_version, "older than 0.13" in old.warnings[0]) == ("0.13", True)
    assert read(dump(moe_extended_tp=False, cuda_graph_impl="none") + VOCABULARY).megatron_version == "0.15"
    assert read(dump(use_mcore_models=False) + VOCABULARY).unmodelled == ("use_mcore_models",)
