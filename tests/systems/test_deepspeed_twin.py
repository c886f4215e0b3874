"""The DeepSpeed twin and its reader, without torch. The expected figures were measured with the real packages."""

import json
import subprocess
import sys

import pytest

from memtwin import assess, estimate
from memtwin.deepspeed import estimator, zero
from memtwin.deepspeed.forward.ops import Pass
from memtwin.deepspeed.sharding import Sharder

OLD = "--deepspeed-version 0.18.9 --transformers-version 4.57.6"
BF16 = {"bf16": {"enabled": True}}
MIXTRAL = {"num_local_experts": 4}
UNEVEN = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3}


def preset(name, **keys):
    return {"preset_model": name, **keys}


def custom(*specs, **keys):
    return {"partition_config": {"layer_specs": list(specs), **keys}}


@pytest.mark.parametrize(
    ("family", "model", "tensor", "flags", "expected"),
    [
        ("llama", {}, preset("llama"), "", [76_096] * 2),
        ("llama", {}, {}, "", [67_904] * 2),
        ("llama", {}, {}, OLD, [76_096] * 2),
        ("llama", {"tie_word_embeddings": True}, {}, "", [51_520] * 2),
        ("llama", {"tie_word_embeddings": True}, {}, OLD, [59_712] * 2),
        ("llama", {}, {}, "--deepspeed-version 0.19.4", [76_096] * 2),
        ("llama", {}, {}, "--deepspeed-version 0.19.6", [67_904] * 2),
        ("llama", {"tie_word_embeddings": True}, {}, "--deepspeed-version 0.19.6", [59_712] * 2),
        ("llama", {"tie_word_embeddings": True}, {}, "--deepspeed-version 0.19", [51_520] * 2),
        ("qwen2", {}, preset("qwen2"), "", [76_224] * 2),
        ("bloom", {}, preset("bloom"), "", [67_008] * 2),
        ("mixtral", MIXTRAL, preset("mixtral"), "", [291_648] * 2),
        ("mixtral", MIXTRAL, preset("mixtral"), OLD, [168_768] * 2),
        ("mixtral", MIXTRAL, {}, "", [283_456] * 2),
        ("phi3", {"num_key_value_heads": 8}, preset("phi3"), "", [80_192] * 2),
        ("glm", {"head_dim": 8}, preset("chatglm"), "", [119_360] * 2),
        ("glm", {"head_dim": 8}, {}, OLD, [76_224] * 2),
        ("codegen", {}, {}, "", [74_624] * 2),
        ("codegen", {}, {}, OLD, [82_944] * 2),
        ("llama", UNEVEN, preset("llama"), "", [57_072, 52_464]),
        ("llama", {"num_key_value_heads": 1}, preset("llama"), "", [82_240, 63_808]),
        ("llama", {}, preset("llama", tp={"tp_grain_size": 64}), "", [76_096 - 16 * 384, 76_096 + 16 * 384]),
        ("llama", {}, preset("llama", tp={"tp_grain_size": 128}), "", [76_096 + 48 * 384, 76_096 - 48 * 384]),
        ("llama", {}, preset("llama", tp={"tp_grain_size": 128}), OLD, [76_096] * 2),
    ],
)
def test_parameters_of_every_tensor_rank(deepspeed_job, family, model, tensor, flags, expected):
    profile = estimate(deepspeed_job(family, model, tensor, flags=flags))
    assert [rank.parameters for rank in profile.ranks] == expected


@pytest.mark.parametrize(("merged", "expected"), [(True, 76_096 + 2 * 15_360), (False, 119_104)])
def test_custom_specs_come_before_the_preset_or_replace_it(deepspeed_job, merged, expected):
    whole_mlp = custom({"patterns": [r".*\.mlp\."], "partition_type": "skip"}, use_default_specs=merged)
    assert estimate(deepspeed_job(tensor=preset("llama") | whole_mlp)).ranks[0].parameters == expected


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_splits_the_optimizer_over_the_replicas(deepspeed_job, stage):
    job = deepspeed_job(tensor=preset("llama"), zero={"stage": stage}, world_size=4, **BF16)
    state = zero.state(job, Sharder(job, [0]).trees()[0].sizes(), 0)
    assert (state.master, state.moments) == pytest.approx((152_192, 304_384), rel=0.005)


@pytest.mark.parametrize("family", ["llama", "mixtral", "bloom", "gpt2", "falcon"])
@pytest.mark.parametrize("flags", ["", "--gradient-checkpointing", OLD])
@pytest.mark.parametrize("length", [4, 512])
def test_leaving_out_like_layers_changes_no_figure(deepspeed_job, monkeypatch, family, flags, length):
    job = deepspeed_job(family, {"num_hidden_layers": 7}, zero={"stage": 2}, flags=f"{flags} --seq-length {length}")
    folded = estimate(job).ranks[0]
    monkeypatch.setattr(estimator, "Pass", lambda tape, job, folds: Pass(tape, job, folds=False))
    assert estimate(job).ranks[0].peak_bytes == folded.peak_bytes == sum(folded.at_peak.values())
    assert folded.resident_bytes <= folded.first_step_peak_bytes <= folded.peak_bytes


def test_auto_is_filled_in_as_the_trainer_does(deepspeed_job):
    sizes = {"reduce_bucket_size": 4096, "stage3_prefetch_bucket_size": 3686, "stage3_param_persistence_threshold": 640}
    stated = deepspeed_job(zero={"stage": 3, **sizes}, gradient_accumulation_steps=4, world_size=8, **BF16)
    automatic = deepspeed_job(
        zero={"stage": 3, **dict.fromkeys(sizes, "auto")},
        **dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_accumulation_steps"), "auto"),
        **{precision: {"enabled": "auto"} for precision in ("bf16", "fp16")},
        flags="--bf16 --per_device_train_batch_size=2 --gradient_accumulation_steps 4",
        world_size=8,
    )
    assert (automatic.zero, automatic.ds_config) == (stated.zero, stated.ds_config)
    assert estimate(automatic).ranks == estimate(stated).ranks
    (assumed,) = automatic.warnings
    assert all(f"{key} as {size:,}" in assumed for key, size in sizes.items())


def test_an_ordinary_trainer_command_draws_no_doubt_and_no_warning(deepspeed_job):
    job = deepspeed_job(flags="--optim adamw_torch --ddp_timeout 9 --eval_strategy no --learning_rate 1e-5 --do_train")
    assert (job.unmodelled, job.warnings, job.optimizer) == ((), (), "foreach")
    assert "Did you mean --bf16?" in deepspeed_job(flags="--bf-16").warnings[0]


def test_an_open_micro_batch_is_the_trainers_default(deepspeed_job):
    job = deepspeed_job(train_micro_batch_size_per_gpu="auto")
    assert (job.micro_batch_size, "taken as 8" in job.warnings[0]) == (8, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"family": "mixtral", "tensor": preset("mixtral")}, "experts stay whole on every rank"),
        ({"tensor": preset("chatglm")}, "preset_model chatglm matches nothing"),
        ({"model": {"num_key_value_heads": 1}}, "No attention heads fall to rank 1"),
        ({"zero_optimization": {"stage": 2}, **BF16}, "takes 1 GB in every backward pass"),
        ({"tensor": preset("llama", keep_module_on_host=True)}, "172,032 more bytes on the host"),
        ({"family": "bloom", "tensor": preset("bloom", keep_module_on_host=True)}, "198,400 more bytes on the host"),
        ({"tensor": {"autotp_size": 0, "tp": {"tp_size": 2}}}, "Set autotp_size to 2"),
        ({"tensor": {"dtype": "fp16"}}, "no effect in training"),
        ({"family": "bloom"}, "Upstream failure"),
        ({"zero": {"stage": 3}, "flags": OLD}, "refuses ZeRO 3"),
        ({"zero": {"stage": 3}, "flags": "--deepspeed-version 0.19.3"}, "refuses ZeRO 3"),
        ({"tensor": {"vocab_parallel_lm_head": True}, "flags": "--deepspeed-version 0.19.6"}, "refuses a config"),
        ({"zero": {"stage": 2, "offload_param": {"device": "cpu"}}}, "moves nothing to the host below ZeRO 3"),
        ({"family": "gpt2"}, "AutoTP does not support GPT-2"),
        ({"family": "falcon", "model": {"multi_query": False}}, "adds in place"),
    ],
)
def test_surprises_are_told(deepspeed_job, options, words):
    assert estimate(deepspeed_job()).warnings == ()
    assert any(words in warning for warning in estimate(deepspeed_job(**options)).warnings)


def test_the_default_bucket_stays_under_zero_3(deepspeed_job):
    rank = estimate(deepspeed_job(zero_optimization={"stage": 3}, **BF16)).ranks[0]
    assert 10**9 < rank.resident_bytes < 1.01 * 10**9


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"tensor": {"replace_with_kernel_inject": True}}, "tensor_parallel.replace_with_kernel_inject"),
        ({"tensor": {"injection_policy_tuple": ["o_proj"]}}, "tensor_parallel.injection_policy_tuple"),
        ({"zero": {"stage": 3, "offload_param": {"device": "nvme"}}}, "zero_optimization.offload_param(nvme)"),
        ({"zero": {"zero_hpz_partition_size": 8, "mics_shard_size": -1}}, "zero_optimization.zero_hpz_partition_size"),
        ({"zero": {"memory_efficient_linear": False}}, "zero_optimization.memory_efficient_linear"),
        ({"torch_autocast": {"enabled": True}, "compile": {"deepcompile": False}}, "torch_autocast"),
        ({"something_new": 1, "_comment": "ours", "wandb": {"enabled": True}}, "something_new"),
        (
            {"tensor": custom({"patterns": [".*q_proj"], "Shape": [2, -1]})},
            "tensor_parallel.partition_config.layer_specs.Shape",
        ),
        ({"flags": "--optim adafactor --learning_rate 1e-5"}, "--optim"),
        ({"flags": "--eval_strategy steps --eval_steps 5"}, "--eval-strategy"),
        ({"flags": "--deepspeed-version 0.14.4"}, "--deepspeed-version"),
        ({"family": "gpt_neox"}, "activations(gpt_neox)"),
        ({"family": "mistral", "model": {"sliding_window": 8}}, "sliding_window"),
    ],
)
def test_what_is_not_modelled_is_named(deepspeed_job, options, name):
    assert estimate(deepspeed_job(**options)).unmodelled == (name,)


@pytest.mark.parametrize(("stage", "rises"), [(0, (49_152, 24_576)), (3, (74_240, 49_664))])
def test_the_hybrid_engine_has_phases_of_its_own(deepspeed_job, stage, rises):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    options = {"hybrid_engine": {"enabled": True}, "world_size": 2, **BF16}
    phases = estimate(deepspeed_job("gpt_neox", {}, {"autotp_size": 1}, zero, **options)).ranks[0].phase_peak_bytes
    assert phases == dict(zip(("to_inference", "to_training"), rises, strict=True))


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ({"tensor": preset("lama")}, "tensor_parallel.preset_model"),
        ({"tensor": custom({"patterns": ["(q_proj"]})}, "layer_specs[0].patterns"),
        ({"tensor": custom({"patterns": ["(.*)*X"]})}, "layer_specs[0].patterns"),
        ({"tensor": custom({"patterns": ".*q_proj"})}, "layer_specs[0].patterns"),
        ({"tensor": custom({"patterns": [".*"], "partition_type": "diagonal"})}, "partition_type"),
        ({"tensor": custom({"patterns": [".*q_proj"], "shape": [[10, 10], -1]})}, "layer_specs[0].shape"),
        ({"tensor": custom({"patterns": [".*q_proj"], "shape": [2, -1], "partition_dim": 2})}, "partition_dim"),
        ({"tensor": custom({"patterns": [".*q_proj"]}, strict_mode=True)}, "strict_mode"),
        ({"family": "phi3", "tensor": preset("phi3")}, "preset_model: the 128 rows"),
        ({"family": "phi3"}, "refuses the tp_plan"),
        ({"tensor": {"autotp_size": 3}}, "tensor_parallel.autotp_size"),
        ({"tensor": {"autotp_size": 1.5}}, "tensor_parallel.autotp_size"),
        ({"tensor": {"tp": {"tp_size": 4}}}, "tensor_parallel.tp.tp_size"),
        ({"tensor": {"tp_grain_size": 64}}, "tensor_parallel.tp_grain_size"),
        ({"tensor": {"autotp_sise": 2}}, "Did you mean autotp_size"),
        ({"zero": {"stage": 4}}, "zero_optimization.stage"),
        ({"zero": {"stage": 2, "offload_optimizer": {"device": "CPU"}}}, "'CPU' for zero_optimization.offload_opt"),
        ({"zero": {"stage": 2}, "data_types": {"grad_accum_dtype": "FP32"}}, "'FP32' for data_types.grad_accum"),
        ({"family": "gpt2", "model": {"n_positions": 15}}, "has 15 positions"),
        ({"train_batch_size": 7}, "train_batch_size"),
        ({"fp16": {"enabled": True}, **BF16}, "fp16.enabled"),
        ({"bf16": True}, "bf16 in"),
        ({"model": {"num_key_value_heads": 3}}, "num_key_value_heads"),
        ({"model": {"hidden_size": None}}, "hidden_size"),
        ({"model": {"num_hidden_layers": 10**9}}, "num_hidden_layers"),
        ({"family": "t5"}, "model_type"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_key(command, deepspeed_files, options, key):
    model, config = deepspeed_files(**options)
    flags = ["--deepspeed", config, "--seq-length", 16]
    result = command("estimate", model, "--system", "deepspeed", "--world-size", 2, "--", *flags)
    assert (result.exit_code, result.stdout) == (2, "")
    assert key in result.stderr


def test_the_command_reports_every_tensor_rank_without_torch(deepspeed_files):
    model, config = deepspeed_files(model=UNEVEN)
    config.write_text(config.read_text(), encoding="utf-8-sig")
    arguments = ["estimate", model.parent, "--system", "deepspeed", "--world-size", "8", "--json"]
    arguments += ["--", "--deepspeed", config, "--seq-length", "16"]
    code = "import sys; sys.modules['torch'] = None; from memtwin.cli import main; main()"
    printed = json.loads(
        subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, check=True).stdout
    )
    assert (printed["system"], printed["evidence"]) == ("deepspeed", "twin")
    assert [rank["rank"] for rank in printed["ranks"]] == [0, 1]
    for rank in printed["ranks"]:
        assert sum(row["parameters"] for row in rank["modules"]) == rank["parameters"]


@pytest.mark.parametrize(
    ("keys", "status", "message"),
    [
        ({"zero": {"stages": 3}}, 2, "Did you mean stage?"),
        ({"zero": {"stag": 2}}, 2, "zero_optimization.stag in"),
        ({"zero": {"Stage": 2}}, 2, "Did you mean stage?"),
        ({"bf16": {"enable": True}}, 2, "Did you mean enabled?"),
        ({"zero_optimisation": {"stage": 3}}, 0, "Did you mean zero_optimization?"),
        ({"zero_optimization": "auto"}, 0, ""),
        ({"zero": {"stage": "auto"}}, 0, "has no number"),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": "auto"}, 0, "from train_batch_size"),
    ],
)
def test_a_slip_in_the_config_is_named(command, deepspeed_files, keys, status, message):
    model, config = deepspeed_files(**keys)
    result = command("estimate", model, "--system", "deepspeed", "--", "--deepspeed", config, "--seq-length", 16)
    assert (result.exit_code, message in result.stderr) == (status, True)


def test_the_report_says_what_the_hosts_figure_leaves_out_and_offers_no_script(command, deepspeed_files):
    model, config = deepspeed_files(zero={"stage": 2, "cpu_offload": True}, something_new=1)
    result = command("estimate", model, "--system", "deepspeed", "--", "--deepspeed", config, "--seq-length", 16)
    assert [words in result.stdout for words in ("unsure", "pinned buffers", "--script")] == [True, True, False]


def test_a_section_in_other_letters_is_not_seen_and_makes_the_verdict_unsure(deepspeed_job):
    job = deepspeed_job(ZeRO_optimization={"stage": 3})
    assert (job.zero.stage, assess(job).verdict.answer, job.unmodelled) == (0, "unsure", ("ZeRO_optimization",))
    assert "Did you mean zero_optimization?" in job.warnings[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"model_type": "llama"}', "is not a DeepSpeed config"), ('{"bf16": {}, "bf16": {}}', "bf16 more than once")],
)
def test_a_file_that_deepspeed_cannot_take_is_refused(command, deepspeed_files, text, words):
    model, config = deepspeed_files()
    config.write_text(text)
    result = command("estimate", model, "--system", "deepspeed", "--", "--deepspeed", config, "--seq-length", 16)
    assert (result.exit_code, words in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("version", "words", "phases"),
    [("4.44.2", None, True), ("4.48.3", "does nothing", False), ("4.57.6", "deepspeed.initialize fails", True)],
)
def test_the_hybrid_engine_starts_only_with_older_transformers(deepspeed_job, version, words, phases):
    options = {"hybrid_engine": {"enabled": True}, "flags": f"--transformers-version {version}"}
    profile = estimate(deepspeed_job("gpt_neox", {}, {"autotp_size": 1}, **options))
    failures = [warning for warning in profile.warnings if "Upstream" in warning]
    assert [words in failure for failure in failures] == ([True] if words else [])
    assert bool(profile.ranks[0].phase_peak_bytes) == phases


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon", "baichuan", "gpt_neox", "deepseek_v2"])
def test_every_family_has_rows_for_its_modules(command, deepspeed_files, family):
    model, config = deepspeed_files(family, {"num_key_value_heads": 8}, {"autotp_size": 1})
    arguments = ["estimate", model, "--system", "deepspeed", "--modules"]
    flags = ["--", "--deepspeed", config, "--seq-length", 16]
    assert "(x2)" in command(*arguments, *flags).stdout
    (rank,) = json.loads(command(*arguments, "--json", *flags).stdout)["ranks"]
    assert sum(row["parameters"] for row in rank["modules"]) == rank["parameters"]
    assert all(sum(row["activation_bytes"] for row in rank["modules"] if f".{n}" in row["path"]) for n in (0, 1))


LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"intermediate_size": 14336, "vocab_size": 128_256}


@pytest.fixture
def large(deepspeed_job):
    def make(zero, world_size=8, length=2048, **options):
        flags = f"--seq-length {length} --gradient-checkpointing"
        zero = {"reduce_bucket_size": "auto", **zero}
        return deepspeed_job(
            "llama", LLAMA_8B, {"autotp_size": 1}, zero, flags=flags, world_size=world_size, **BF16, **options
        )

    return make


@pytest.mark.parametrize(
    ("zero", "host_memory", "answer", "fails_in"),
    [
        ({"stage": 0}, None, "does not fit", "resident state"),
        ({"stage": 2}, None, "fits", None),
        ({"stage": 2, "zero_quantized_gradients": True}, None, "unsure", None),
        ({"stage": 2, "cpu_offload": True}, 512, "fits", None),
        ({"stage": 2, "cpu_offload": True}, 128, "does not fit", "host"),
    ],
)
def test_the_verdict(large, zero, host_memory, answer, fails_in):
    verdict = assess(large(zero, host_memory=host_memory)).verdict
    assert (verdict.answer, verdict.fails_in) == (answer, fails_in)


def test_a_node_holds_18_bytes_of_each_parameter_under_offload(large):
    """Master weights, their gradients and two moments in fp32, and the bf16 gradients. The weights add 2 more."""
    offload = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    for settings, each in ((offload, 18), (offload | {"offload_param": {"device": "cpu"}}, 20)):
        assert assess(large(settings)).verdict.host.bytes_per_node == pytest.approx(each * 8_030_261_248, rel=1e-4)


def test_the_verdict_rests_on_the_fullest_replica(large):
    job = large({"stage": 2}, world_size=32, length=128)
    peaks = [rank.peak_bytes for rank in estimate(job, range(32)).ranks]
    assert assess(job).verdict.highest.allocated == max(peaks) > peaks[0]


def test_a_job_that_deepspeed_cannot_run_is_never_said_to_fit(deepspeed_job):
    assert assess(deepspeed_job("gpt2")).verdict.answer == "unsure"
