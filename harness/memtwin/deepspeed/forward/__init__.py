"""The forward pass of each family on the tape, with tensors held in the variables that `transformers` uses."""

from memtwin.deepspeed.forward import bloom, gpt, llama
from memtwin.deepspeed.forward.ops import Pass, head_and_loss
from memtwin.deepspeed.tree import Module
from memtwin.tape.autograd import Tensor

BODIES = {"bloom": bloom.body, "gpt2": gpt.gpt2, "falcon": gpt.falcon} | dict.fromkeys(
    ("llama", "mistral", "qwen2", "qwen3", "mixtral"), llama.body
)


def causal_lm(run: Pass, module: Module) -> tuple[Tensor, Tensor]:
    body, head = module.children
    hidden = run.call(body, BODIES[run.model.family])
    run.before_head = run.tape.span(0).peak
    return head_and_loss(run, head, hidden)
