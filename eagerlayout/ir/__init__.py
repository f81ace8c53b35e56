"""What a fused kernel computes, as data: no tensors, no sizes and no Triton."""
