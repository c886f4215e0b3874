"""The probe of DeepSpeed: the real engine around a real `transformers` model."""

from functools import partial

from memtwin.probes import machine, prober
from memtwin.probes.targets import DEEPSPEED

Prober = partial(prober.Prober, target=DEEPSPEED)
measure = partial(prober.measure, target=DEEPSPEED)
choose = partial(machine.choose, target=DEEPSPEED)
slots = partial(machine.slots, target=DEEPSPEED)
