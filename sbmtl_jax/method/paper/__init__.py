"""SB-MTL, as published."""
