"""Filling modules, state dicts and DTensors, and building transformers models to fill."""
