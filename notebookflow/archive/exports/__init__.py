"""A run's stages for other tools: SQL, Parquet, JSON Lines and CSV."""
