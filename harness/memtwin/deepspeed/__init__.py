"""DeepSpeed with AutoTP and ZeRO on a Hugging Face model: the reader of its job, and its twin."""
