"""What the probes of DeepSpeed and FasterTransformer share: both run a real `transformers` model."""
