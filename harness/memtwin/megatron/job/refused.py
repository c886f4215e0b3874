"""The one list of what memtwin refuses in any form of input: other architectures, and flags that no job can use."""

from collections.abc import Container
from typing import NamedTuple

from memtwin.errors import InputError

# Each flag with the way out.
REFUSED = {
    "--batch-size": "Megatron no longer takes it. Use --micro-batch-size.",
    "--model-parallel-size": "Megatron no longer takes it. Use --tensor-model-parallel-size.",
    "--checkpoint-activations": (
        "Megatron no longer takes it. Use --recompute-granularity full with --recompute-method and "
        "--recompute-num-layers."
    ),
    "--yaml-cfg": "memtwin does not read that form of configuration. Give the flags, or a model_config.yaml.",
}


class Architecture(NamedTuple):
    name: str
    words: str
    """What gives it away in a --spec, a training script's name or the class of a Bridge config."""
    flags: str
    """Flags that only it takes."""
    dumped: str = ""
    """The arguments that give it away in a log. Those of its other flags have values in a GPT's log too."""


ARCHITECTURES = (
    Architecture(
        "T5",
        "t5",
        "--decoder-num-layers --encoder-pipeline-model-parallel-size --encoder-tensor-model-parallel-size "
        "--pipeline-model-parallel-split-rank",
        "decoder_num_layers",
    ),
    Architecture("BERT", "bert", "--bert-no-binary-head --bert-load --ict-head-size"),
    Architecture(
        "vision or vision-language",
        "llava megatronmimo mimomodel vlm",
        "--vision-pretraining --vision-pretraining-type --vision-backbone-type --language-model-type "
        "--vision-model-type --freeze-LM --freeze-lm --freeze-ViT --freeze-vit",
        "vision_pretraining language_model_type vision_model_type freeze_lm freeze_vit disable_vision_class_token",
    ),
    Architecture("DeepSeek-V4", "deepseekv4", "--csa-compress-ratios", "csa_compress_ratios"),
    Architecture("Retro", "retro", "--retro-project-dir --retro-add-retriever", "retro_add_retriever"),
)


def refuse_named_architecture(what: str, name: Container[str]) -> None:
    """`name` is in lower case: a list of words, or a text in which a word may stand anywhere."""
    for architecture in ARCHITECTURES:
        if any(word in name for word in architecture.words.split()):
            raise other_architecture(what, architecture.name)


def refuse_deepspeed_fork(what: str, flags: Container[str]) -> None:
    """`flags` are those that are on."""
    for name in ("--deepspeed", "--deepspeed-config", "--zero-stage", "--ds-pipeline-enabled"):
        if name in flags:
            raise InputError(
                f"{what} is of Megatron-DeepSpeed, since it has {name}. That fork has its own layers, pipeline and "
                "ZeRO optimizer, which memtwin does not model."
            )


def other_architecture(what: str, name: str) -> InputError:
    return InputError(
        f"{what} belongs to a {name} model, another architecture. memtwin covers GPT-style and hybrid decoders only. "
        "`memtwin measure JOB --script FILE` measures any model with your own training script."
    )
