"""Tools that show what eagerlayout did and whether it works on this machine."""
