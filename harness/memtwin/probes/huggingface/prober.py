"""The one prober, by the name that it had for the `transformers` models."""

from memtwin.probes.prober import Prober

ModelProber = Prober
