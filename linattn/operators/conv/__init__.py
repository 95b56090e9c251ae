"""Causal depthwise convolutions: their kernels, and the stages that `linear_attention` begins with."""
