"""Where states keep their sequences: slots, pages and the spill file. It launches no kernel."""
