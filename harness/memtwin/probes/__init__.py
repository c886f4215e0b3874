"""The probes, which run the real model. Importing this package does not import torch."""

from memtwin.probes.launch import is_leader
from memtwin.probes.machine import choose, slots
from memtwin.probes.ops import describe_op
from memtwin.probes.prober import Prober, measure

__all__ = ["Prober", "choose", "describe_op", "is_leader", "measure", "slots"]
