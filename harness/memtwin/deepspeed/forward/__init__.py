"""The forward pass of each family on the tape, with tensors held in the variables that `transformers` uses."""

from memtwin.deepspeed.forward import bloom, llama

FORWARDS = {"bloom": bloom.causal_lm} | dict.fromkeys(
    ("llama", "mistral", "qwen2", "qwen3", "mixtral"), llama.causal_lm
)
