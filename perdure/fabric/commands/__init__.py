"""Changing runs from outside their bodies: starting, settling, cancelling, ending and erasing them."""
