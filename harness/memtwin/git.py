"""Which commit a folder is at."""

import subprocess
from contextlib import suppress
from pathlib import Path


def commit_of(folder: Path) -> str | None:
    """The commit of the folder's repository, with `-dirty` where tracked files differ from it."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout.strip()
    return None
