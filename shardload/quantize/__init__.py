"""From values to the parts of an encoding: choosing scales, and rounding to codes. Exports and syncs share it."""
