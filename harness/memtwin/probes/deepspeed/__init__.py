"""The probe of DeepSpeed: the real engine around a real `transformers` model."""

from memtwin.probes.huggingface.prober import ModelProber


class Prober(ModelProber):
    system = "deepspeed"
    packages = ("torch", "transformers", "deepspeed")


choose, slots, measure = Prober.choose, Prober.slots, Prober.measure_once
