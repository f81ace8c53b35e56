"""Which layout the program sees, and which one each op runs in."""
