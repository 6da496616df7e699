"""Adapters for the kernel's Protocols, and the factory that wires them."""
