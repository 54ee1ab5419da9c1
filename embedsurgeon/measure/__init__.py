"""Running a model: corpora, the batched forward pass and additive statistics."""
