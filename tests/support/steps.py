"""A short run that is published to a store, and the export of each of its steps."""

from shardload import WeightPublisher, from_tensors
from tests.support.publishing import nudge
from tests.support.syncing import exported


def publish_steps(state, config, like, store, folder, count, **options):
    """Return the export of each version, by its number. They are written in `folder`."""
    publisher, exports = WeightPublisher(from_tensors(state, config), store, like, **options), {}
    for step in range(count):
        nudge(state, step)
        version = publisher.publish().version
        exports[version] = exported(state, config, folder / f"export-{version}", like)
    return exports


def flipped(data, at):
    damaged = bytearray(data)
    damaged[at] ^= 4
    return bytes(damaged)
