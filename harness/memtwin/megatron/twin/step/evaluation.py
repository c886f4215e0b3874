"""Evaluation: forward passes with no gradients, no dropout and no CUDA graphs, at a micro-batch size of their own."""

from dataclasses import replace

from memtwin.megatron.job import Job, Settings
from memtwin.megatron.twin.layout import Chunks
from memtwin.megatron.twin.modules.gpt import micro_batch
from memtwin.megatron.twin.step.pipeline import Pipeline
from memtwin.tape.autograd import rounded

_AS_IN_EVALUATION = {
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "lora_dropout": 0.0,
    "cuda_graph_impl": "none",
    "cpu_offloading_num_layers": 0,
    "recompute_granularity": None,
    "distribute_saved_activations": False,
    "overlap_moe_expert_parallel_comm": False,
}


def evaluates(settings: Settings) -> bool:
    return settings.eval_iters != "0" and bool(settings.eval_iters or settings.eval_interval)


def evaluation_pipeline(job: Job, context_rank: int) -> Pipeline:
    size = job.settings.eval_micro_batch_size or job.settings.micro_batch_size
    settings = Settings(**vars(job.settings) | _AS_IN_EVALUATION | {"micro_batch_size": size})
    return Pipeline(replace(job, settings=settings), context_rank)


def evaluation_bytes(pipeline: Pipeline, chunks: Chunks) -> int:
    """The most that a forward pass holds, with its input, and the output of the pass before."""
    most, hidden = 0, rounded(pipeline.model.hidden)
    for chunk, _ in chunks:
        tape = pipeline.tape_for(chunk)
        tape.recording = False
        micro_batch(tape, pipeline.trees, chunk, None if chunk.is_first else tape.new(hidden * chunk.depths_in))
        most = max(most, tape.span(0).peak + (0 if chunk.is_last else hidden * chunk.depths_out))
    return most
