"""Say what model work a store still lacks. It needs no torch, so a laptop can check a study."""
