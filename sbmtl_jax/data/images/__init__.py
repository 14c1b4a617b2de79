"""From files and arrays to squares of 8-bit RGB."""
