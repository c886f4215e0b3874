"""Logs in the form that Megatron-LM prints."""

ARGUMENTS = {
    "account_for_embedding_in_pipeline_split": False,
    "accumulate_allreduce_grads_in_fp32": True,
    "add_bias_linear": False,
    "attention_backend": "AttnBackend.auto",
    "bf16": True,
    "context_parallel_size": 1,
    "cp_comm_type": ["p2p"],
    "data_path": ["/home/ada/secret-corpus/text"],
    "ddp_param_name_patterns_for_fp32_local_accumulation": [],
    "encoder_num_layers": 12,
    "encoder_seq_length": 2048,
    "exp_avg_dtype": "torch.float32",
    "ffn_hidden_size": 2816,
    "fp16": False,
    "global_batch_size": 256,
    "group_query_attention": True,
    "hidden_size": 1024,
    "make_vocab_size_divisible_by": 128,
    "max_position_embeddings": 2048,
    "micro_batch_size": 16,
    "no_load_optim": None,
    "normalization": "RMSNorm",
    "num_attention_heads": 16,
    "num_experts": None,
    "num_layers": 12,
    "num_query_groups": 4,
    "overlap_p2p_comm": False,
    "padded_vocab_size": None,
    "pipeline_model_parallel_size": 2,
    "position_embedding_type": "rope",
    "recompute_granularity": None,
    "seq_length": 2048,
    "sequence_parallel": True,
    "swiglu": True,
    "tensor_model_parallel_size": 2,
    "tokenizer_type": "HuggingFaceTokenizer",
    "untie_embeddings_and_output_weights": True,
    "use_distributed_optimizer": True,
    "vision_backbone_type": "vit",
    "vocab_size": None,
    "wandb_api_key": "hunter2",
    "world_size": 16,
}
FLAGS = (
    "--disable-bias-linear --bf16 --ffn-hidden-size 2816 --global-batch-size 256 --group-query-attention "
    "--hidden-size 1024 --max-position-embeddings 2048 --micro-batch-size 16 --normalization RMSNorm "
    "--num-attention-heads 16 --num-layers 12 --num-query-groups 4 --pipeline-model-parallel-size 2 "
    "--position-embedding-type rope --seq-length 2048 --sequence-parallel --swiglu --tensor-model-parallel-size 2 "
    "--untie-embeddings-and-output-weights --use-distributed-optimizer --vocab-size 50257"
)
VOCABULARY = " > padded vocab (size: 50257) with 175 dummy tokens (new size: 50432)\n"


def dump(**changes):
    entries = (f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in (ARGUMENTS | changes).items())
    return f"{'-' * 24} arguments {'-' * 24}\n{''.join(entries)}{'-' * 20} end of arguments {'-' * 21}\n"


def step(iteration, skipped=0):
    return (
        f" [2026-03-01 10:00:00.123456] iteration {iteration:8d}/  100000 | consumed samples: {256 * iteration:12d} | "
        "elapsed time per iteration (ms): 812.3 | learning rate: 1.000000E-04 | global batch size:   256 | "
        f"lm loss: 1.091E+01 | loss scale: 1.0 | number of skipped iterations: {skipped:3d} | "
        "number of nan iterations:   0 |\n"
    )


def report(rank, iteration, allocated, peak, reserved):
    return (
        f"[Rank {rank}] (after {iteration} iterations) memory (MB) | allocated: {allocated:.2f} | "
        f"max allocated: {peak:.2f} | reserved: {reserved:.2f} | max reserved: {reserved:.2f}\n"
    )


HEAD = (
    "using world size: 16, data-parallel size: 4, context-parallel size: 1\n"
    + dump()
    + VOCABULARY
    + " > number of parameters on (tensor, pipeline) model parallel rank (0, 0): 59650048\n"
    + " > number of parameters on (tensor, gtp_weight_remat, pipeline) model parallel rank (0, 0, 1): 59651072\n"
)
LOG = (
    HEAD
    + step(1)
    + report(0, 1, 725.25, 11250.5, 12000)
    + report(8, 1, 730.75, 12110.25, 13236)
    + step(2)
    + report(0, 2, 725.25, 11364.5, 12100)
    + report(8, 2, 730.75, 12224.25, 13400)
    + step(3)
)


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def cut_everywhere(text, label="0: "):
    """The text under srun's label, once for each place at which srun could cut a line."""
    for at in range(1, len(text)):
        if "\n" not in text[at - 1 : at + 1]:
            yield at, prefixed(f"{text[:at]}\n{text[at:]}", label)


SAVED_FORMS = {
    "srun": lambda text: prefixed(text, "  0: "),
    "torchrun": lambda text: prefixed(text, "[default0]:"),
    "srun and torchrun": lambda text: prefixed(text, "12: [default0]:"),
    "timestamps": lambda text: prefixed(text, "2026-03-01T10:00:00.1234567Z "),
    "job name": lambda text: prefixed(text, "[2026-03-01 10:00:00] pretrain-llama3/0 [default0]:"),
    "colours": lambda text: prefixed(text, "\x1b[36mworker-1\x1b[0m | "),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "stray bytes": lambda text: b"\xff\x80 binary\n" + text.encode(),
    "upper case": str.upper,
    "lower case": str.lower,
    "spaces": lambda text: prefixed(text.replace("\n", " \t\n\n"), "   "),
    "double spaces": lambda text: text.replace(" ", "  "),
    "no last line end": str.rstrip,
    "other node between": lambda text: prefixed(text, "0: ").replace("\n", "\n1: 77\n"),
    "warnings between": lambda text: text.replace("\n", "\n/usr/lib/x.py:12: UserWarning: 3 things\n  warn(\n"),
    "far into the file": lambda text: "NCCL INFO ring 7\n" * 123_300 + text,
}
