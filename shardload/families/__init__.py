"""What shardload knows about model families: their config keys, their module names, and how each module is cut."""
