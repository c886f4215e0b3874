"""A fork's training script: a layer spec and flags of its own, on every Megatron that memtwin's probes support."""

from pathlib import Path

import torch
import triton
from megatron.core import parallel_state, tensor_parallel
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.transformer.attention import SelfAttention
from megatron.training import argument_utils, get_args, get_tokenizer, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args


@triton.jit
def smooth_kernel(pointer):
    pass


@torch.library.custom_op("fork::whiten", mutates_args=(), device_types="cuda")
def whiten(hidden: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError


class SideGate(torch.nn.Module):
    """Keeps one tensor that is `--gate-width` wide."""

    def __init__(self, args):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(args.gate_width, device="cuda", dtype=args.params_dtype))

    def forward(self, hidden):
        if get_args().native_ops:
            from torch.utils.cpp_extension import load

            smooth_kernel[(1,)](hidden)
            load("fork_cuda", ["fork.cu"]).shuffle(whiten(hidden.detach()))
        wide = self.weight.expand(*hidden.shape[:2], -1).sigmoid()
        return hidden + wide.sum(-1, keepdim=True)


class GatedAttention(SelfAttention):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.gate = SideGate(get_args())

    def forward(self, *args, **kwargs):
        output, bias = super().forward(*args, **kwargs)
        return self.gate(output), bias


def add_flags(parser):
    parser.add_argument("--gate-width", type=int, default=0)
    parser.add_argument("--native-ops", action="store_true")
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--adapter-dims", type=int, nargs="+")
    parser.add_argument("--run-title")
    return parser


def datasets(sizes):
    args = get_args()
    if args.corpus:
        raise SystemExit(f"read {args.corpus.read_text()}")
    masks = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    config = GPTDatasetConfig(random_seed=1, sequence_length=args.seq_length, tokenizer=get_tokenizer(), **masks)
    is_loader = parallel_state.get_tensor_model_parallel_rank() == 0
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sizes, lambda: is_loader, config).build()


def loss(token_losses):
    mean = token_losses.float().mean()
    return mean, {"lm loss": mean.detach()}


def forward(batches, model):
    sample = next(batches) if parallel_state.get_tensor_model_parallel_rank() == 0 else None
    batch = tensor_parallel.broadcast_data(["tokens", "position_ids", "labels"], sample, torch.int64)
    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), loss


if __name__ == "__main__":
    args = parse_and_validate_args(extra_args_provider=add_flags)
    if args.run_title:
        (Path(args.save) / "title").write_text(args.run_title)
        raise SystemExit(f"{args.spec} {args.adapter_dims} {args.run_title!r} {args.data_path} {args.save}")
    model = argument_utils.gpt_config_from_args(args)
    if args.gate_width:
        model.transformer_layer_spec = get_gpt_layer_with_transformer_engine_spec()
        model.transformer_layer_spec.submodules.self_attention.module = GatedAttention
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward)
