"""Megatron-LM's own training scripts, and a recipe of Megatron-Bridge."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from memtwin.measurement import judged
from memtwin.megatron.script import load_script

pytestmark = [pytest.mark.probe, pytest.mark.long_script]

ENTRY_SCRIPTS = Path(__file__).parents[4] / "shared" / "entry-scripts"
HYBRID = "--hybrid-layer-pattern M* --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec"
RECIPE = """
import sys
from megatron.bridge import AutoBridge
from megatron.bridge.recipes.common import _peft_common, _pretrain_common
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from transformers import LlamaConfig

is_lora = sys.argv[1] == "lora"
config = _peft_common() if is_lora else _pretrain_common()
sizes = dict(hidden_size=512, intermediate_size=1024, num_hidden_layers=2, num_attention_heads=4, vocab_size=1024)
model = LlamaConfig(**sizes, architectures=["LlamaForCausalLM"], dtype="bfloat16")
config.model = AutoBridge.from_hf_config(model).to_megatron_provider(load_weights=False)
config.model.seq_length = config.dataset.seq_length
config.model.tensor_model_parallel_size = 2
config.checkpoint.pretrained_checkpoint = "/their/checkpoint"
(finetune if is_lora else pretrain)(config, forward_step)
"""


@pytest.mark.parametrize(
    ("name", "flags", "module"),
    [
        ("pretrain_gpt.py", "--tensor-model-parallel-size 2", "SelfAttention"),
        ("pretrain_gpt.py", "--tensor-model-parallel-size 2 --sft --position-embedding-type rope", "SelfAttention"),
        ("pretrain_hybrid.py", f"--tensor-model-parallel-size 2 {HYBRID}", "MambaMixer"),
    ],
)
def test_megatrons_own_scripts_have_the_twins_peak_on_the_second_tensor_rank(runner, small, name, flags, module):
    if not (ENTRY_SCRIPTS.exists() and version("megatron-core").startswith("0.19.")):
        pytest.skip("needs the training scripts of Megatron-LM 0.19 in ../shared/entry-scripts, and that Megatron")
    job = load_script(ENTRY_SCRIPTS / name, arguments=[*small, *flags.split()])
    measurement = judged(job, runner.measure(job, [1]))
    assert module in {row.type for row in measurement.fullest.modules}
    assert measurement.fullest.peak_bytes == pytest.approx(measurement.estimate.highest_peak_bytes, rel=0.005)
    assert measurement.verdict.answer == "fits"


@pytest.mark.parametrize("kind", ["pretrain", "lora"])
def test_a_bridge_recipe_runs_and_writes_nothing(runner, written, kind):
    if not find_spec("megatron.energon"):
        pytest.skip("needs Megatron-Bridge with its dependencies")
    job = written(RECIPE, arguments=[kind], world_size=4)
    measurement = judged(job, runner.measure(job, [1]))
    assert (measurement.job.parallel.tensor, measurement.verdict.answer) == (2, "fits")
    assert bool(measurement.fullest.trainable_parameters) == (kind == "lora")
    assert measurement.estimate, measurement.refusal
    assert not Path("nemo_experiments").exists()
