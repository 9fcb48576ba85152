"""Search and lay out the embeddings of patches and cell groups."""
