"""What the installed Megatron makes of flags. Run as a script: megatron_oracle.py QUESTIONS.json ANSWERS.json

It goes as far as Megatron can without a GPU or a process group: parser, validation, tokenizer and configs.
"""

import argparse
import enum
import json
import os
import sys
from pathlib import Path
from unittest import mock

# TE's native library does not load without CUDA, and Megatron imports without TE.
sys.modules["transformer_engine"] = None
# Nor does it need the kernels of Mamba and Gated DeltaNet, which fail to import without a GPU.
sys.modules["fla"] = sys.modules["mamba_ssm"] = None
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"

import torch  # noqa: E402
from megatron.core import __version__, parallel_state  # noqa: E402
from megatron.core.num_microbatches_calculator import ConstantNumMicroBatchesCalculator  # noqa: E402
from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.training import argument_utils, arguments, training  # noqa: E402

RUN = ["--lr", "1e-4", "--train-iters", "2", "--eval-interval", "9", "--tokenizer-type", "NullTokenizer", "--mock-data"]
DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.uint8: "fp8"}


def plain(value):
    return value.name if isinstance(value, enum.Enum) else DTYPES.get(value) if isinstance(value, torch.dtype) else None


def pretend_hopper_with_te():
    def fused_adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad):
        """The optimizer's config inspects this signature."""

    sys.modules["transformer_engine.pytorch.optimizers"] = mock.Mock(FusedAdam=fused_adam)
    stand_ins = {
        "is_te_min_version": lambda *_, **__: True,
        "get_device_arch_version": lambda: 9,
        "fused_apply_rotary_pos_emb": object(),
        "_print_args": lambda *_: None,
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            vars(module).update({key: value for key, value in stand_ins.items() if key in vars(module)})
    torch.cuda.get_device_capability = lambda *_: (9, 0)


def describe(parser):
    defaults = vars(parser.parse_args([]))
    return {
        name: {
            "dest": action.dest,
            "nargs": action.nargs,
            "const": action.const,
            "type": getattr(action.type, "__name__", None),
            "choices": list(action.choices or ()),
            "default": defaults[action.dest],
        }
        for action in parser._actions
        for name in action.option_strings
    }


def configs(args):
    """Build the model's, the optimizer's and the gradient buffers' configs, and return the model's."""
    # Since 0.21, one container holds and validates them all.
    if not hasattr(argument_utils, "gpt_data_config_from_args"):
        build_tokenizer(args)
        training.get_megatron_optimizer_config(args)
        training.get_megatron_ddp_config(args)
        return arguments.core_transformer_config_from_args(args)

    from megatron.training.vocab_utils import build_tokenizer_and_pad_vocab_size

    container = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    build_tokenizer_and_pad_vocab_size(
        container.tokenizer, args.make_vocab_size_divisible_by, args.tensor_model_parallel_size
    )
    args.padded_vocab_size = container.tokenizer.padded_vocab_size
    container.finalize()
    container.validate()
    return container.model.transformer


def layers(config):
    chunks = range(config.virtual_pipeline_model_parallel_size or 0) or [None]
    stages = []
    for stage in range(config.pipeline_model_parallel_size):
        with (
            mock.patch.object(parallel_state, "get_pipeline_model_parallel_rank", return_value=stage),
            mock.patch.object(parallel_state, "get_virtual_pipeline_model_parallel_world_size", return_value=chunks[0]),
        ):
            stages.append([get_num_layers_to_build(config, chunk, stage) for chunk in chunks])
    return stages


def answer(parser, argv, world_size):
    os.environ["WORLD_SIZE"] = str(world_size)
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if "--use-megatron-fsdp" in argv else "1"
    try:
        args = parser.parse_args([*argv, *RUN])
        args.rank, args.world_size = 0, world_size
        arguments.validate_args(args)
        config = configs(args)
        batches = ConstantNumMicroBatchesCalculator(
            args.global_batch_size,
            args.micro_batch_size,
            args.data_parallel_size,
            args.decrease_batch_size_if_needed,
            0,
        )
        return {"args": vars(args), "layers": layers(config), "micro_batches": batches.get()}
    except (AssertionError, ValueError, TypeError, RuntimeError, SystemExit) as refusal:
        return {"refusal": repr(refusal)}


def main(questions, answers):
    pretend_hopper_with_te()
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    arguments.add_megatron_arguments(parser)
    result = {
        "version": __version__,
        "flags": describe(parser),
        "answers": [answer(parser, *question) for question in json.loads(Path(questions).read_text())],
    }
    Path(answers).write_text(json.dumps(result, default=plain))


if __name__ == "__main__":
    main(*sys.argv[1:])
