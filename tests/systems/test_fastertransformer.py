"""The FasterTransformer twin. Expected bytes are from lyraBELLE's loader and FasterTransformer's own allocations."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from statistics import median

import h5py
import pytest

from memtwin import assess, compare, estimate, load_job
from memtwin.errors import InputError, ProbeError
from memtwin.fastertransformer.checkpoint import import_checkpoint
from memtwin.fastertransformer.job import RUNTIME_BYTES
from memtwin.probes import Prober
from memtwin.probes.targets import FASTERTRANSFORMER
from memtwin.validation.cases import recorded_cases

RECORDED = Path(__file__).parents[3] / "shared/recorded/fastertransformer.csv"
BLOOM_7B = {"hidden_size": 4096, "n_head": 32, "n_layer": 30, "vocab_size": 250_880}
BELLE_INI = """
[belle]
model_name =
num_layer = 4
head_num = 8
inter_size = 256
size_per_head = 8
vocab_size = 250
tensor_para_size = 2
weight_data_type = fp16
model_variant = bloom-pre
"""


def weights(job):
    return [rank.at_peak["weights"] for rank in estimate(job).ranks]


@pytest.mark.parametrize(
    ("flags", "model", "expected"),
    [
        ("", {}, [432_384]),
        ("--data-type fp32", {}, [2 * 432_384]),
        ("--data-type bf16", {"tie_word_embeddings": False}, [464_384]),
        ("--tensor-para-size 2", {}, [233_984]),
        ("--tensor-para-size 2 --pipeline-para-size 2", {}, [133_248] * 2),
        ("--tensor-para-size 2 --int8-mode 1", {}, [138_496]),
        ("--tensor-para-size 2 --pipeline-para-size 2 --data-type int8", {}, [85_504] * 2),
        ("--tensor-para-size 2 --adapter-inter-size 16", {"tie_word_embeddings": False}, [283_520]),
        ("", BLOOM_7B, [14_138_032_128]),
        ("--tie-word-embeddings false", BLOOM_7B, [16_193_241_088]),
    ],
)
def test_weights(bloom_job, flags, model, expected):
    assert weights(bloom_job(flags, **model)) == expected


def test_experts_and_their_gate_weigh_on_their_own_stage(bloom_job):
    dense, sparse = (
        weights(bloom_job(f"--pipeline-para-size 2 {more}")) for more in ("", "--expert-num 4 --moe-layers 3")
    )
    assert sparse == [dense[0], dense[1] + 2 * (3 * (2 * 64 * 256 + 256 + 64) + 4 * 64)]


@pytest.mark.parametrize(
    ("batch", "prompt", "cache", "buffers"),
    [
        (1, 128, 314_572_800, 338_778_272),
        (8, 128, 2_516_582_400, 2_735_650_432),
        (96, 32, 25_669_140_480, 26_423_264_096),
    ],
)
def test_buffers_at_7b(bloom_job, batch, prompt, cache, buffers):
    parts = (
        estimate(bloom_job(f"--batch-size {batch} --input-len {prompt} --output-len 512", **BLOOM_7B)).ranks[0].at_peak
    )
    assert parts["kv_cache"] == cache
    assert parts["kv_cache"] + parts["activations"] == pytest.approx(buffers, rel=0.005)


def test_the_cache_is_split_by_tp_and_pp_and_grows_with_beams(bloom_job):
    flags = "--tensor-para-size 2 --pipeline-para-size 2 --batch-size 2 --input-len 16 --output-len 8"
    one, four = (estimate(bloom_job(f"{flags} --beam-width {n}", hidden_size=128, n_head=4)).ranks[0] for n in (1, 4))
    assert one.at_peak["kv_cache"] == 24_576
    assert four.at_peak["kv_cache"] == 4 * 24_576 + 2 * 4 * 8 * 24


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_the_largest_batch_is_the_largest_that_fits(bloom_job, stages):
    job = bloom_job(f"--pipeline-para-size {stages} --input-len 1024 --output-len 64", **BLOOM_7B)
    fitting = [batch for batch in range(1, 500) if assess(replace(job, batch_size=batch)).verdict.answer == "fits"]
    assert 1 < max(fitting) == estimate(job).largest_batch < 400
    assert estimate(replace(job, gpu_memory_bytes=2**32)).largest_batch == 0


def parts(job):
    return estimate(job).ranks[0].at_peak


@pytest.mark.parametrize(("flags", "answer"), [("8", "fits"), ("256", "does not fit"), ("8 --lora on", "unsure")])
def test_the_verdict(command, tmp_path, flags, answer):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bloom", **BLOOM_7B}))
    words = f"estimate config.json --system fastertransformer -- --input-len 512 --output-len 512 --batch-size {flags}"
    last = command(*words.split()).stdout.splitlines()[-1]
    assert (f"): {answer}." in last, "None" in last) == (True, False)


def test_context_log_probabilities_take_logits_for_every_token_of_every_beam(tmp_path):
    def activations(line):
        (tmp_path / "config.ini").write_text(f"{BELLE_INI}[request]\nrequest_batch_size=3\nbeam_width=2\n{line}")
        return parts(load_job(tmp_path, system="fastertransformer"))["activations"]

    more = 3 * 2 * 128 * (8 * 256 + 2 * 64 + 4)
    assert activations("context_log_probs=true") == activations("context_log_probs=false") + more
    assert activations("return_cum_log_probs=2") == activations("") + more


def test_the_samplers_hold_seven_tables_as_wide_as_the_vocabulary(bloom_job):
    assert parts(bloom_job("--batch-size 10"))["workspace"] == 32 * 2**20 + 7 * 4 * 10 * 256


def test_the_beams_of_a_prompt_share_its_attention(bloom_job):
    shared, apart = (
        parts(bloom_job(f"--batch-size 2 --beam-width 4 --shared-contexts-ratio {ratio}")) for ratio in (1, 0.5)
    )
    assert apart["activations"] - shared["activations"] == (8 - 2) * 128 * (12 * 2 * 64 + (2 + 4) * 8 * 128)


@pytest.mark.parametrize(("family", "gpu", "unsure"), [("gpt2", "a100", ()), ("bloom", "a100", ("FMHA_ENABLE",))])
def test_fused_attention_has_no_scores(bloom_job, family, gpu, unsure):
    plain, fused = (bloom_job("", {"FMHA_ENABLE": value}, gpu, model_type=family) for value in ("OFF", "ON"))
    assert parts(plain)["activations"] - parts(fused)["activations"] == (2 + 4) * 8 * 128**2
    assert fused.unmodelled == unsure


@pytest.mark.parametrize(("dtype", "copy"), [("fp32", 0), ("fp16", 2 * 64 * 256)])
def test_only_16_bit_heads_are_padded_to_8(bloom_job, dtype, copy):
    flags = f"--tensor-para-size 2 --data-type {dtype}"
    odd, even = (parts(bloom_job(flags, vocab_size=size))["activations"] for size in (250, 256))
    assert odd - even == (copy or -8 * 6)


def test_the_runtimes_constant_is_fitted_on_one_model_and_holds_for_the_others():
    runs = [
        (case.family, estimate(case.job()).ranks[0].peak_bytes, case.recorded.measured.ranks[0].peak_bytes)
        for case in recorded_cases(["fastertransformer-*"])
    ]
    fitted = median(device - peak for model, peak, device in runs if model.endswith("350m"))
    assert fitted == pytest.approx(RUNTIME_BYTES, abs=2**20)
    errors = [abs((peak + RUNTIME_BYTES) / device - 1) for model, peak, device in runs if not model.endswith("350m")]
    assert (len(runs), len(errors)) == (42, 28)
    assert median(errors) <= 0.0152


@pytest.mark.skipif(not RECORDED.exists(), reason="the published runs are not at hand in ../shared/recorded")
def test_the_recorded_runs_are_the_published_ones():
    shipped = recorded_cases(["fastertransformer-*"])
    for row, case in zip(csv.DictReader(RECORDED.read_text().splitlines()), shipped, strict=True):
        job, device = case.job(), case.recorded.measured.ranks[0].peak_bytes
        sizes = job.model.heads, job.model.head_size, job.model.layers, job.model.vocabulary
        ours = [*sizes, job.batch_size, job.input_len, job.output_len, round(device / 2**30, 2)]
        assert ours == [float(value) for value in list(row.values())[1:]]


@pytest.mark.parametrize("text", [BELLE_INI, "\ufeff" + BELLE_INI.upper().replace("\n", " ; a note\r\n  ")])
def test_a_config_ini_gives_the_same_model(tmp_path, bloom_job, text):
    (tmp_path / "config.ini").write_text(text)
    assert estimate(load_job(tmp_path, system="fastertransformer")) == estimate(bloom_job("--tensor-para-size 2"))


def test_the_examples_ini_names_its_model_and_its_request(tmp_path):
    sizes = "head_num=12\nsize_per_head=64\nvocab_size=50257\ndecoder_layers="
    run = "[ft_instance_hyperparameter]\nmodel_name=gpt_124M\nmax_seq_len=1024\nsparse=1\nmemory_len=64\n"
    run += "[request]\nrequest_batch_size=8"
    (path := tmp_path / "gpt_config.ini").write_text(f"{run}\n[gpt_124M]\n{sizes}12\n[other]\n{sizes}2")
    job = load_job(path, system="fastertransformer")
    assert (job.batch_size, job.unmodelled) == (8, ("--sparse", "memory_len"))
    assert estimate(job).ranks[0].parameters == 124_439_808 + 50_257 * 768


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        ("-- --tensor-para-size 3", "--tensor-para-size"),
        ("-- --pipeline-para-size 3", "--pipeline-para-size"),
        ("--world-size 8 -- --pipeline-para-size 2", "--world-size"),
        ("-- --data-type fp8", "--data-type"),
        ("-- --data-type fp32 --int8-mode 1", "no int8 with fp32"),
        ("-- --batch-size 0", "--batch-size"),
        ("-- --expert-num 4 --moe-layers 9", "--moe-layers"),
        ("-- --expert-num 4", "--moe-layers"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_key(command, tmp_path, arguments, key):
    (tmp_path / "config.ini").write_text(BELLE_INI)
    result = command("estimate", "config.ini", "--system", "fastertransformer", *arguments.split())
    assert result.exit_code == 2
    assert key in result.stderr


@pytest.fixture
def checkpoint(tmp_path):
    """The 64-wide BLOOM, split two ways."""
    shapes = {"model.wte": (250, 64)}
    shapes |= {
        f"model.{norm}_layernorm.{part}": (64,) for norm in ("pre_decoder", "final") for part in ("weight", "bias")
    }
    split = {"attention.query_key_value": (64, 96), "mlp.dense_h_to_4h": (64, 128)}
    joined = {"attention.dense": (32, 64), "mlp.dense_4h_to_h": (128, 64)}
    for layer in (f"model.layers.{number}" for number in range(4)):
        for rank in range(2):
            shapes |= {f"{layer}.{name}.weight.{rank}": shape for name, shape in (split | joined).items()}
            shapes |= {f"{layer}.{name}.bias.{rank}": shape[1:] for name, shape in split.items()}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes |= {f"{layer}.{norm}.{part}": (64,) for part in ("weight", "bias")}
        shapes |= {f"{layer}.{name}.bias": (64,) for name in joined}
    with h5py.File(path := tmp_path / "2-gpu-fp16.h5", "w") as file:
        for name, shape in shapes.items():
            file.create_group(name).create_dataset("weights", shape, "float16")
    return path


def test_importing_a_checkpoint_gives_each_ranks_weights(command, checkpoint):
    for options, expected in (([], [233_984] * 2), (["--world-size", 4], [133_248] * 4)):
        printed = json.loads(command("import", checkpoint, "--json", *options).stdout)
        assert [rank["resident_bytes"] for rank in printed["ranks"]] == expected
    assert "467,968" in command("import", checkpoint, "--", "--data-type", "fp32").stdout


def test_a_damaged_checkpoint_is_refused(checkpoint):
    name = "model.layers.2.attention.dense.weight.1"
    with h5py.File(checkpoint, "a") as file:
        del file[name]
    with pytest.raises(InputError, match=r"lacks model\.layers\.2\.attention\.dense\.weight"):
        import_checkpoint(checkpoint)
    with h5py.File(checkpoint, "a") as file:
        file[name] = h5py.ExternalLink(checkpoint, "model.wte")
    with pytest.raises(InputError, match="not a group with a dataset"):
        import_checkpoint(checkpoint)
    checkpoint.write_bytes(checkpoint.read_bytes()[:2000])
    with pytest.raises(InputError, match="as HDF5"):
        import_checkpoint(checkpoint)


@pytest.mark.deepspeed
def test_weights_and_cache_are_those_of_the_real_bloom(bloom_job):
    request = "--batch-size 2 --input-len 16 --output-len 8"
    with Prober("cpu", target=FASTERTRANSFORMER) as prober:
        for job in (bloom_job(request), bloom_job(f"{request} --data-type fp32", tie_word_embeddings=False)):
            estimated, measured = estimate(job), prober.measure(job)
            assert compare(estimated, measured).passed
            assert estimated.ranks[0].resident_bytes == measured.ranks[0].resident_bytes
        with pytest.raises(ProbeError, match="itself is not run"):
            prober.measure(bloom_job("--tensor-para-size 2"))
