"""What each model family writes: sentinels, layouts and headers, and the `fim:` block that chooses among them."""
