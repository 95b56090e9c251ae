"""The backward passes of the gated delta rule and of the convolution before it."""
