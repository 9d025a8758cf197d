"""Where an engine comes from: one interface, and one module for each kind of source."""
