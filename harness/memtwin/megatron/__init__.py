"""Megatron-Core with Transformer Engine: its jobs, their readers and its twin."""
