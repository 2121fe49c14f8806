"""Residual and product codebooks: several ordinary fits, fed by one batch."""
