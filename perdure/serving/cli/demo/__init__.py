"""`perdure demo`: a refund that outlives its worker, and happens once."""
