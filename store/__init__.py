"""Write, open and check stores."""
