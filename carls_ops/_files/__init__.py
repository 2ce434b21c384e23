"""Other programs' files: Parquet, word2vec and TensorBoard's projector."""
