"""The probe of FasterTransformer, which is not run itself: the weights and KV cache of the real BLOOM."""

from memtwin.probes.huggingface.prober import ModelProber


class Prober(ModelProber):
    system = "fastertransformer"
    packages = ("torch", "transformers")


choose, slots, measure = Prober.choose, Prober.slots, Prober.measure_once
