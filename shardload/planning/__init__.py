"""From a catalog and a layout to a plan: frozen data, with no I/O and no process group."""
