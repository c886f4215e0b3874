"""The errors that memtwin raises on purpose."""


class MemtwinError(Exception):
    """Something the user can act on. The message names the cause and the way out."""

    exit_status = 2


class InputError(MemtwinError):
    """A job, case or option is wrong."""


class RefusedError(InputError):
    """Each of a job's values is sound, but the system that runs it would refuse them together."""


class ProbeError(MemtwinError):
    """A probe could not run."""

    exit_status = 3


class CannotRunHere(ProbeError):
    """The job is sound, but this machine's GPU, number of GPUs or packages cannot run it."""
