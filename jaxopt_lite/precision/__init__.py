"""Low-precision storage: the formats of moments, and the remainder of a 16-bit parameter."""
