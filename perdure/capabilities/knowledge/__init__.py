"""Search over a folder of documents."""
