"""Fills the KV cache of the real `transformers` model, which holds the same weights and cache as FasterTransformer."""

import torch

from memtwin.errors import ProbeError
from memtwin.fastertransformer.job import FasterTransformerJob
from memtwin.probes.huggingface import model as models
from memtwin.profile import RankProfile


def run(job: FasterTransformerJob, rank: int, probe: str) -> tuple[RankProfile, list[str]]:
    if not job.hf_config or job.world_size > 1 or job.int8 or job.model.adapter or job.model.experts:
        raise ProbeError(
            "FasterTransformer itself is not run. Its probe is the transformers model, so it needs a config.json, "
            "one GPU, and no int8, adapters or experts."
        )
    _, device = models.start(probe)
    model = models.build(job.hf_config, job.dtype, "eager", 6).to(device).eval()
    shape = job.batch_size * job.beam_width, job.input_len + job.output_len
    with torch.no_grad():
        output = model.base_model(torch.zeros(shape, dtype=torch.long, device=device), use_cache=True)
    cache = output.get("cache") or output["past_key_values"]
    held = [*model.parameters(), *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]
    figures = RankProfile(rank, 0, model.num_parameters(), resident_bytes=sum(tensor.nbytes for tensor in held))
    return figures, []
