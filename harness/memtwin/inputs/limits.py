"""How large an input may be. Each limit is far above real use, and is checked before the work that it bounds."""

MAX_FILE_BYTES = 512 * 1024
MAX_FLAGS = 5_000
MAX_VALUES = 200_000
"""Values of all flags together. YAML aliases can repeat a long list far beyond the size of the file."""
MAX_LAYERS = 100_000
MAX_UNLIKE_LAYERS = 1_000
"""Where layers differ, or the twin has to run each of them."""
MAX_MTP_LAYERS = 32
MAX_LAYOUT_LENGTH = 400_000
"""Characters of a pipeline layout once its repetitions are written out."""
MAX_WORLD_SIZE = 10_000_000
MAX_INTEGER = 10**15
MAX_SCRIPT_STEPS = 50_000
MAX_SCRIPT_CHARACTERS = 20_000_000
"""The statements and words that are followed in a shell script, and the text that they make."""
MAX_RUNS = 1_000
"""Runs in one log."""
