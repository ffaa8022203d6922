"""How weights and optimizer state are held in fewer bytes, and which state can bear it."""
