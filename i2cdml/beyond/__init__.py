"""What goes past the paper. The paper's own methods need none of it."""
