"""Megatron's and TE's modules as forward functions on the tape. Each takes the tape and the model first."""
