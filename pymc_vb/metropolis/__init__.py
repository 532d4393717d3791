"""Compiled transitions of SubMetropolis, UMIDMetropolis and Langevin."""
