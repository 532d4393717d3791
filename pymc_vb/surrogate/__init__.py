"""An emulator of an expensive density, and exact transitions that use it."""
