"""L0: Protocols, frozen dataclasses, enums and errors. Standard library only, and no I/O."""
