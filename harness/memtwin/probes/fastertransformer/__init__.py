"""The probe of FasterTransformer, which is not run itself: the weights and KV cache of the real BLOOM."""

from functools import partial

from memtwin.probes import machine, prober
from memtwin.probes.targets import FASTERTRANSFORMER

Prober = partial(prober.Prober, target=FASTERTRANSFORMER)
measure = partial(prober.measure, target=FASTERTRANSFORMER)
choose = partial(machine.choose, target=FASTERTRANSFORMER)
slots = partial(machine.slots, target=FASTERTRANSFORMER)
