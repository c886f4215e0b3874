"""The probe of FasterTransformer, which is not run itself: the weights and KV cache of the real BLOOM."""
