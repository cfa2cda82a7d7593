"""What sample `i` is made from: a window of code, or packed rows."""
