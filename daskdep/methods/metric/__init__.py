"""Learning metrics: exploratory methods that a class variable supervises (Klami 2008, 6.2)."""
