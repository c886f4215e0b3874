"""FasterTransformer serving GPT, BLOOM or BELLE: the reader of its job, its twin, and its checkpoints."""
