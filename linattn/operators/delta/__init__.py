"""The gated delta rule: `gated_delta_rule`, `linear_attention` and the chunk stages."""
