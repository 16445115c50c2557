"""The two ends of a version store: `WeightPublisher` on a trainer, and `WeightFollower` on a server."""
