"""The format of a version store, and reading any of its versions as a folder. docs/versions.md describes it."""
