"""The twin: an estimator of Megatron's memory that uses the standard library alone."""

from memtwin.megatron.twin.estimator import estimate

__all__ = ["estimate"]
