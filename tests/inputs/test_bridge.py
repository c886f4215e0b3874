"""Jobs from Megatron-Bridge's run config and logs. tests/job holds the reader against Megatron's own run configs."""

from collections import Counter

import pytest
from sample_logs import SAVED_FORMS, cut_everywhere, prefixed

from memtwin import load_job
from memtwin.errors import InputError
from memtwin.megatron.readers.source import read_pasted

CONFIG = """\
_target_: megatron.bridge.training.config.ConfigContainer
comm_overlap:
  data_parallel_size: 4
dataset:
  create_attention_mask: false
  path_to_cache: /home/ada/cache
  sequence_length: 2048
ddp:
  grad_reduce_in_fp32: true
  use_distributed_optimizer: true
mixed_precision: bf16_mixed
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  add_bias_linear: false
  attention_softmax_in_fp32: true
  ffn_hidden_size: 2816
  gated_linear_unit: true
  hidden_size: 1024
  layernorm_epsilon: 1e-6
  normalization: RMSNorm
  num_attention_heads: 16
  num_layers: 12
  num_moe_experts: null
  num_query_groups: 4
  params_dtype: {_target_: torch.bfloat16}
  pipeline_model_parallel_size: 2
  position_embedding_type: rope
  recompute_modules:
  - core_attn
  seq_length: 8192
  share_embeddings_and_output_weights: false
  should_pad_vocab: false
  virtual_pipeline_model_parallel_size: 3
  vocab_size: 32002
train:
  global_batch_size: 256
  micro_batch_size: 2
"""
FLAGS = (
    "--num-layers 12 --hidden-size 1024 --ffn-hidden-size 2816 --num-attention-heads 16 --group-query-attention "
    "--num-query-groups 4 --seq-length 2048 --max-position-embeddings 2048 --swiglu --disable-bias-linear --bf16 "
    "--normalization RMSNorm --position-embedding-type rope --untie-embeddings-and-output-weights "
    "--padded-vocab-size 32002 --global-batch-size 256 --micro-batch-size 2 --use-distributed-optimizer "
    "--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 3 --attention-softmax-in-fp32 "
    "--no-create-attention-mask-in-dataloader --fp8-recipe tensorwise --skip-argument-checks"
)
EXPECTED = load_job(flags=FLAGS.split(), world_size=8, environ={})
LOG = f"------- Task Configuration -------\n{CONFIG}\n{'-' * 34}\n"
SUMMARY = f"""\
{"=" * 70}
Configuration Summary (Non-Default Values vs Megatron Core)
{"=" * 70}

[ddp] Non-default values (vs Mcore DistributedDataParallelConfig):
  grad_reduce_in_fp32: True  (Mcore default: False)

[model] Non-default values (vs Mcore TransformerConfig):
  attention_backend: <AttnBackend.flash: 1>  (Mcore default: <AttnBackend.auto: 5>)
  bf16: True  (Mcore default: False)
  gated_linear_unit: True  (Mcore default: False)
  hidden_size: 1024  (Mcore default: 0)
  normalization: 'RMSNorm'  (Mcore default: 'LayerNorm')
  num_attention_heads: 16  (Mcore default: 0)
  num_layers: 12  (Mcore default: 0)

{"-" * 70}
Other Configuration Values:
{"-" * 70}

[train]:
  micro_batch_size: 2

[dataset]:
  seq_length: 2048

{"=" * 70}
"""


def is_expected(job):
    return (job.settings, job.parallel, job.warnings) == (EXPECTED.settings, EXPECTED.parallel, ())


@pytest.mark.parametrize("form", ["crlf", "bom", "utf-16", "upper case", "no last line end"])
def test_a_run_config(read, form):
    assert is_expected(read(SAVED_FORMS[form](CONFIG)))


def test_a_checkpoint_folder(write):
    assert is_expected(load_job(write(CONFIG, "iter_0000100/run_config.yaml").parent, environ={}))


@pytest.mark.parametrize("form", ["srun", "srun and torchrun", "job name", "crlf", "other node between", "spaces"])
def test_a_log_with_the_config(read, form):
    assert is_expected(read(SAVED_FORMS[form](LOG)))


def test_cut_lines_and_warnings_in_the_config(read):
    text = LOG.replace("size: 256", "size: 2\n56").replace(
        "hidden_size: 1024", "hid\nden_size: 1024\nWARNING: slow disk"
    )
    assert is_expected(read(prefixed(text, "0: ")))


def test_a_log_that_ends_inside_the_config(read):
    with pytest.raises(InputError, match="is cut off"):
        read(LOG[: LOG.index("56\n")])


def test_a_log_with_the_summary_asks_for_what_that_leaves_out(read):
    with pytest.raises(InputError, match="Add --vocab-size, --position-embedding-type, --untie"):
        read(SUMMARY)
    flags = "--vocab-size 32000 --position-embedding-type rope --untie-embeddings-and-output-weights false"
    settings = read(prefixed(SUMMARY.replace("1024", "10\n24"), "0: "), flags).settings
    assert (settings.hidden_size, settings.seq_length, settings.attention_backend) == (1024, 2048, "flash")
    assert (settings.swiglu, settings.normalization, settings.bias_dropout_fusion) == (True, "RMSNorm", False)


def test_a_layout_as_lists(read):
    layout = f"pipeline_model_parallel_layout: [[embedding{', decoder' * 5}], [{'decoder, ' * 7}loss]]"
    assert read(CONFIG.replace("virtual_pipeline_model_parallel_size: 3", layout)).layers == ((5,), (7,))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("vocab_size: 32002", "vocab_size: null", "Add --vocab-size"),
        ("num_layers: 12", "num_layers: ${depth}", "--num-layers .* expands no variables"),
        ("num_layers: 12", "num_layers: !!python/object/apply:len [[1]]", "lacks --num-layers"),
        ("GPTModelProvider", "MambaModelProvider", "needs --hybrid-layer-pattern"),
        ("num_moe_experts: null", "pipeline_model_parallel_layout: {_target_: Layout}", "Add --pipeline-model"),
        ("  micro_batch_size: 2\n", "", "lacks --micro-batch-size"),
    ],
)
def test_what_a_config_lacks_is_named(read, old, new, message):
    with pytest.raises(InputError, match=message):
        read(CONFIG.replace(old, new))


def test_peft(read):
    peft = "peft:\n  _target_: megatron.bridge.peft.lora.LoRA\n  dim: 8\n  alpha: 16\n  dropout: 0.1\n"
    job = read(CONFIG + peft + "  target_modules: ['*.layers.0.*.linear_qkv']\n  share_expert_adapters: false\n")
    settings = job.settings
    assert (settings.lora_rank, settings.lora_dropout, settings.lora_expert_adapters) == (8, 0.1, "each")
    assert (settings.lora_target_modules, job.unmodelled) == (("*.layers.0.*.linear_qkv",), ())
    assert read(CONFIG + peft.replace("lora.LoRA", "dora.DoRA")).unmodelled == ("peft",)
    assert read(CONFIG + peft + "  dropout_position: post\n").unmodelled == ("peft.dropout_position",)


def test_packed_rows_set_the_length(read):
    job = read(CONFIG.replace("dataset:\n", "dataset:\n  offline_packing_specs: {packed_sequence_size: 4096}\n"))
    assert (job.settings.seq_length, job.settings.packs_sequences) == (4096, True)


@pytest.mark.parametrize("entry", ["attention_chunk_size: 8192", "transformer_layer_spec: {_target_: my.spec}"])
def test_a_key_that_is_not_known_is_named_with_its_line(read, entry):
    job = read(CONFIG.replace("model:\n", f"model:\n  {entry}\n"))
    name = f"model.{entry.partition(':')[0]}"
    assert (job.unmodelled, job.places[name].rpartition(", ")[2]) == ((name,), "line 13")


def test_an_enum_without_its_name(read):
    enum = "  attention_backend: {_args_: [1], _call_: true, _target_: megatron.core.transformer.enums.AttnBackend}\n"
    assert read(CONFIG.replace("model:\n", f"model:\n{enum}")).settings.attention_backend == "flash"


def test_checks_of_the_command_line_do_not_apply(read):
    job = read(CONFIG + "optimizer:\n  optimizer_cpu_offload: true\n  use_distributed_optimizer: false\n")
    assert job.settings.optimizer_cpu_offload and job.settings.use_distributed_optimizer


@pytest.mark.parametrize("form", ["srun", "job name", "crlf"])
def test_a_log_without_a_banner_gives_its_last_config(read, form):
    text = "starting\n" + CONFIG.replace("num_layers: 12", "num_layers: 24") + CONFIG + "training ...\n"
    assert read(SAVED_FORMS[form](text)).settings == EXPECTED.settings


def test_wherever_srun_cuts_the_config_the_job_is_the_same_or_refused():
    outcomes = Counter()
    for at, text in cut_everywhere(prefixed(LOG, "[default0]:")):
        if at % 3 == 0:
            try:
                outcomes[load_job(read_pasted(text)).settings == EXPECTED.settings or at] += 1
            except InputError:
                outcomes["refused"] += 1
    assert outcomes.keys() <= {True, "refused"}
    assert outcomes["refused"] < outcomes[True] / 10
