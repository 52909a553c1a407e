"""Private utilities: threads, native code, file writes and validation."""
