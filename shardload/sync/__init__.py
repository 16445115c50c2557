"""Sending a trainer's weights to its servers, on a schedule that is fixed once."""
