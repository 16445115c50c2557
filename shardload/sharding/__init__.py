"""Planning, loading and saving one rank's shard."""
