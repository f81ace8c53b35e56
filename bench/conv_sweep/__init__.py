"""The sweep behind the choice of layout and epilogue for a convolution."""
