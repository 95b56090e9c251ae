"""Causal depthwise convolutions: `short_conv`, and the stages that `linear_attention` begins with."""
